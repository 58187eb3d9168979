"""The `upslope` program. Under torchrun, each copy becomes one of its ranks."""

import os
import signal
import sys

from upslope import _core, _sockets
from upslope._ffmpeg import name_ffmpeg


def main() -> None:
    name_ffmpeg()
    if sockets := _sockets.connect_launched():
        for number in set(sockets) - {-1}:
            os.set_inheritable(number, True)
        os.environ["UPSLOPE_RANK_SOCKETS"] = " ".join(map(str, sockets))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(os.path.join(_core.install_root(), "bin/upslope"), ["upslope", *sys.argv[1:]])


if __name__ == "__main__":
    main()
