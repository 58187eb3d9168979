"""Times SD3 and FLUX.1 against diffusers at 1024x1024 on one NVIDIA card, in bf16 on random weights.

It times a guided step of SD3-medium, which is two passes, and FLUX.1-schnell from starting the process to its first
picture, with the files in the page cache.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from common import upslope
from real_models import make
from timing import at_its_best, compare, median_seconds, normal, release_memory

EAGER_JOB = """
import sys, torch
from diffusers import FluxPipeline
pipeline = FluxPipeline.from_pretrained(sys.argv[1], dtype=torch.bfloat16, device_map="cuda")
picture = pipeline("a red ball", num_inference_steps=4, guidance_scale=0, max_sequence_length=256).images[0]
picture.save(sys.argv[1] + "/theirs.png")
"""


def sd3(program: str) -> None:
    model = make("sd3-medium").transformer
    timestep = torch.tensor([500, 500], device="cuda")
    inputs = (normal(2, 16, 128, 128), normal(2, 333, 4096), normal(2, 2048), timestep)
    peer = at_its_best(model.transformer_blocks, lambda: model(*inputs))
    compare(
        program,
        lambda: peer,
        {"SD3": {}},
        rounds=2,
        model="sd3-medium",
        stages="denoise",
        guidance_scale=7,
        warmups=20,
        repeats=30,
    )


def start(program: str, folder: Path) -> None:
    def our_job() -> None:
        print(upslope(program, "generate", model=folder, prompt="a red ball", output=folder / "ours.png")["seconds"])

    def their_job() -> None:
        subprocess.run([sys.executable, "-c", EAGER_JOB, folder], check=True)

    turns = [[median_seconds(job, 0, 1) for job in (our_job, their_job)] for _ in range(3)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    print(f"first picture: {ours:.1f} s against {theirs:.1f} s: {theirs / ours:.2f}x", turns, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    sd3(args.program)
    torch.compiler.reset()
    release_memory()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make("flux-schnell", folder)
        release_memory()
        start(args.program, folder)


if __name__ == "__main__":
    main()
