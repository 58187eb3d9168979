"""Helpers for the benchmarks: Wan-1.3B's real sizes, and running `upslope`."""

import json
import re
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

WAN_1_3B = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}
WAN_SIZE = {"height": 480, "width": 832, "num_frames": 81}
CPU_SIZE = {"height": 272, "width": 480, "num_frames": 17}
GIB = 2**30


def words(flags: dict[str, object]) -> list[str]:
    """Turns a dict into command-line arguments. A value of True gives a flag with no value."""
    line = []
    for name, value in flags.items():
        values = value if isinstance(value, list) else [value]
        line += [f"--{name}", *([] if value is True else map(str, values))]
    return line


def upslope(program: str, command: str, **flags: object) -> Any:
    """Runs one command, and returns the JSON that it prints."""
    line = [program, command, "--json", *words(flags)]
    return json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)


@contextmanager
def serving(program: str, **flags: object) -> Iterator[Callable[[str, dict[str, Any]], bytes]]:
    """Runs `upslope serve` on a free port, and gives a function that posts fields to a route and returns the reply."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        line = [program, "serve", *words({"port": 0, "output_dir": Path(folder) / "jobs", **flags})]
        with log.open("w") as errors, subprocess.Popen(line, stderr=errors) as server:
            try:
                while not (urls := re.findall(r" at (http://\S+)\n", log.read_text())):
                    if server.poll() is not None:
                        raise RuntimeError(log.read_text())
                    time.sleep(0.05)
                client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

                def post(route: str, fields: dict[str, Any]) -> bytes:
                    body, headers = json.dumps(fields).encode(), {"Content-Type": "application/json"}
                    return bytes(client.open(urllib.request.Request(urls[0] + route, body, headers)).read())

                yield post
            finally:
                server.terminate()


def latent_shape(height: int, width: int, num_frames: int) -> tuple[int, ...]:
    return (1, 16, (num_frames - 1) // 4 + 1, height // 8, width // 8)


def print_ops(stage: Any) -> None:
    for op in stage["ops"]:
        rate = f"{op['tflops']:8.4g} TFLOP/s" if op["tflops"] else ""
        print(f"    {op['op']:<16}{'composed' if op['composed'] else '':<9}{op['seconds'] * 1e3:10.1f} ms {rate}")
