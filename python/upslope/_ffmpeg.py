import contextlib
import os


def name_ffmpeg() -> None:
    """Points the library to the ffmpeg that pip installed with it, unless the user has named another."""
    with contextlib.suppress(ImportError, RuntimeError):
        from imageio_ffmpeg import get_ffmpeg_exe

        os.environ.setdefault("UPSLOPE_FFMPEG", get_ffmpeg_exe())
