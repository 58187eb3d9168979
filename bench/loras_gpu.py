"""Times FLUX.1-schnell requests that change a rank-32 LoRA against ones that keep it, in bf16 on random weights.

Each LoRA updates every linear layer of every block. A request has a new prompt, and ends with its pixels on the host.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from timing import release_memory

import upslope

RANK = 32


def write_lora(model: Path, path: Path) -> None:
    factors = {}
    for shard in (model / "transformer").glob("*.safetensors"):
        with safe_open(shard, "pt") as weights:
            shapes = {name: weights.get_slice(name).get_shape() for name in weights.keys()}  # noqa: SIM118
        for name, shape in shapes.items():
            if "transformer_blocks" in name and len(shape) == 2:
                layer = "transformer." + name.removesuffix(".weight")
                for leaf, size in (("A", (RANK, shape[1])), ("B", (shape[0], RANK))):
                    factors[f"{layer}.lora_{leaf}.weight"] = torch.rand(size, dtype=torch.bfloat16).sub_(0.5).mul_(0.02)
    save_file(factors, path)


def measure(model: Path, folder: Path, args: argparse.Namespace) -> None:
    pipe = upslope.Pipeline.from_pretrained(model, device=args.device)
    job = {"width": args.size, "height": args.size, "num_inference_steps": 4, "seed": 1, "quantize": args.quantize}
    numbers = itertools.count()

    def request(lora: str, strength: float = 0.8) -> float:
        start = time.perf_counter()
        if lora not in pipe.get_list_adapters().get("transformer", []):
            pipe.load_lora_weights(folder / lora, adapter_name=lora)
        pipe.set_adapters(lora, strength)
        pipe(f"a red ball, number {next(numbers)}", **job)
        return time.perf_counter() - start

    names = [f"{i}.safetensors" for i in range(3)]
    for name in names:
        write_lora(model, folder / name)
    pipe("a red ball", **job)
    first, *unseen = map(request, names)
    seconds: dict[str, list[float]] = {"the same LoRA": [], "another LoRA": [], "another, at a new strength": []}
    for i in range(args.rounds):
        seconds["another LoRA"].append(request(names[0]))
        seconds["the same LoRA"].append(request(names[0]))
        seconds["another, at a new strength"].append(request(names[1], 0.5 + i / 1000))
    seconds |= {"a file that was never read": unseen, "the first LoRA of all": [first]}
    same = statistics.median(seconds["the same LoRA"])
    for case, times in seconds.items():
        median = statistics.median(times)
        print(f"{case}: {1000 * median:.1f} ms, {median / same - 1:+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, help="a FLUX folder, such as one that requests_gpu.py kept")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--quantize")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.model is None:
            from real_models import make

            make("flux-schnell", folder / "model")
            release_memory()
        measure(args.model or folder / "model", folder, args)


if __name__ == "__main__":
    main()
