"""Times a step of FLUX.1 and Z-Image-Turbo from each kind of quantised file, against Upslope's own step in bf16.

The weights are random codes in memory, so no file is written, and neither PyTorch nor diffusers is needed.
"""

import argparse
import statistics
from typing import Any

from common import print_ops, upslope

CASES: dict[str, dict[str, object]] = {
    "bf16": {},
    "fp8 file, exact": {"weight_format": "fp8"},
    "Q4_0 file, exact": {"weight_format": "q4_0"},
    "fp8 file, --quantize fp8": {"weight_format": "fp8", "quantize": "fp8"},
    "int8_convrot file, --quantize int8": {"weight_format": "int8_convrot", "quantize": "int8"},
    "the same with --attention_bits 16": {"weight_format": "int8_convrot", "quantize": "int8", "attention_bits": 16},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--models", nargs="+", default=["flux-dev", "z-image-turbo"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=10, help="timed steps, after as many warm-ups")
    parser.add_argument("--layers", type=int, help="cut each stack to this many blocks")
    parser.add_argument("--no_fp8_products", action="store_true", help="for a device that has none")
    args = parser.parse_args()
    flags = {"device": args.device, "stages": "denoise", "warmups": args.repeats, "repeats": args.repeats}
    flags |= {"layers": args.layers} if args.layers else {}
    cases = {name: case for name, case in CASES.items() if not (args.no_fp8_products and case.get("quantize") == "fp8")}
    for model in args.models:
        stages: dict[str, list[Any]] = {name: [] for name in cases}
        for _ in range(args.rounds):
            for name, case in cases.items():
                stages[name].append(upslope(args.program, "bench", model=model, **flags, **case)["stages"]["denoise"])
        seconds = {name: statistics.median(run["seconds"] for run in runs) for name, runs in stages.items()}
        for name, own in seconds.items():
            print(f"{model}, {name}: {own * 1e3:.1f} ms: {seconds['bf16'] / own:.2f}x", flush=True)
            print_ops(stages[name][-1])


if __name__ == "__main__":
    main()
