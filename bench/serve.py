"""Measures serving's overhead: the time from request to last byte, against `generate` once the model is loaded."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from common import serving, upslope

JOB = {"prompt": "a red ball moving left in the snow", "num_inference_steps": 50}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    served, direct = [], []
    with tempfile.TemporaryDirectory() as folder, serving(args.program) as post:
        for _ in range(args.rounds):
            start = time.perf_counter()
            post("/v1/videos/sync", JOB)
            served.append(time.perf_counter() - start)
            seconds = upslope(args.program, "generate", **JOB, output=Path(folder) / "direct.mp4")["seconds"]
            direct.append(seconds["total"] - seconds["load"])
    ours, floor = statistics.median(served), statistics.median(direct)
    print(f"served {ours:.3f} s, generate {floor:.3f} s: {ours / floor - 1:+.1%}")


if __name__ == "__main__":
    main()
