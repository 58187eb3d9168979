"""Times warm requests, each with a new prompt, from the call to PNG bytes, against compiled diffusers on one card.

The weights are random and in bf16, and both programs keep them all on the card. For each model it prints diffusers'
time, then Upslope's by stage, and then the rate of `upslope serve` with 8 clients. Upslope's Python package must be
importable. A model may also be the folder of a diffusers pipeline, as in this quick trial:

    python bench/requests_gpu.py build/bin/upslope tests/data/flux-schnell-odd --device cpu --size 64 --eager
"""

import argparse
import base64
import io
import itertools
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import diffusers
import torch
from common import serving
from real_models import make
from timing import release_memory
from torch.nn.attention import SDPBackend, sdpa_kernel

import upslope

Seconds = dict[str, float]

CLIENTS = 8
WARMUPS = 3
# Each model's name in real_models, and the settings that it is published with.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "flux-schnell": ("flux-schnell", {"num_inference_steps": 4, "guidance_scale": 0, "max_sequence_length": 256}),
    "z-image-turbo": ("z-image", {"num_inference_steps": 8, "guidance_scale": 0}),
    "klein-4b": ("klein-4b", {"num_inference_steps": 4, "guidance_scale": 1}),
}
FOLDER_SETTINGS = {"num_inference_steps": 4, "guidance_scale": 0, "max_sequence_length": 48}
NUMBERS = itertools.count(1000)


def new_prompt() -> str:
    """All prompts are about as long, so that diffusers never compiles again."""
    return f"a red ball in the snow, take {next(NUMBERS)}"


def medians(request: Callable[[], Seconds], repeats: int) -> Seconds:
    runs = [request() for _ in range(WARMUPS + repeats)][WARMUPS:]
    return {part: statistics.median(run[part] for run in runs) for part in runs[0]}


def show(name: str, seconds: Seconds) -> None:
    print(f"{name}: " + ", ".join(f"{part} {value * 1e3:.1f} ms" for part, value in seconds.items()), flush=True)


def compile_peer(pipeline: Any) -> None:
    """Compiles each block and the VAE's decoder, and gives cuDNN the attention and the choice of the VAE's kernels."""
    transformer = pipeline.transformer
    for blocks in transformer.children():
        for block in blocks if isinstance(blocks, torch.nn.ModuleList) else ():
            block.compile()
    transformer.forward = sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH], set_priority=True)(
        transformer.forward
    )
    pipeline.vae.to(memory_format=torch.channels_last)
    pipeline.vae.decoder.compile()
    torch.backends.cudnn.benchmark = True


def time_peer(pipeline: Any, settings: dict[str, Any], repeats: int) -> Seconds:
    def request() -> Seconds:
        start = time.perf_counter()
        picture = pipeline(prompt=new_prompt(), **settings).images[0]
        made = time.perf_counter()
        picture.save(io.BytesIO(), "PNG", compress_level=1)
        end = time.perf_counter()
        return {"total": end - start, "png": end - made}

    return medians(request, repeats)


def time_ours(folder: Path, device: str, settings: dict[str, Any], repeats: int, file: Path) -> Seconds:
    pipeline = upslope.Pipeline.from_pretrained(folder, device=device)

    def request() -> Seconds:
        reports = defaultdict(list)
        start = time.perf_counter()
        result = pipeline(
            new_prompt(), progress=lambda stage, *_: reports[stage].append(time.perf_counter()), **settings
        )
        made = time.perf_counter()
        result.save(file)[0].read_bytes()
        end = time.perf_counter()
        stages = {stage: reports[stage][-1] - reports[stage][0] for stage in ("encode", "denoise", "decode")}
        return {"total": end - start, **stages, "png": end - made, "rest": made - start - sum(stages.values())}

    return medians(request, repeats)


def time_server(program: str, folder: Path, device: str, settings: dict[str, Any], repeats: int) -> float:
    """Returns the mean time from one reply to the next, while the queue is full."""
    fields = dict(settings)
    fields["size"] = f"{fields.pop('width')}x{fields.pop('height')}"
    with serving(program, model=folder, device=device) as post, ThreadPoolExecutor(CLIENTS) as clients:

        def request(prompt: str) -> float:
            reply = json.loads(post("/v1/images/generations", fields | {"prompt": prompt}))
            base64.b64decode(reply["data"][0]["b64_json"])
            return time.perf_counter()

        # The last requests only keep the queue full.
        ends = sorted(clients.map(request, [new_prompt() for _ in range(WARMUPS + repeats + CLIENTS // 2)]))
    return (ends[WARMUPS - 1 + repeats] - ends[WARMUPS - 1]) / repeats


def measure(name: str, args: argparse.Namespace, scratch: Path) -> None:
    if name in MODELS:
        folder, settings = (args.keep or scratch) / name, MODELS[name][1]
        peer = make(MODELS[name][0], folder)
    else:
        folder, settings = Path(name), FOLDER_SETTINGS
        peer = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.bfloat16).to(args.device)
        peer.set_progress_bar_config(disable=True)
    settings = settings | {"height": args.size, "width": args.size}
    if not args.eager:
        compile_peer(peer)
    theirs = time_peer(peer, settings, args.repeats)
    show(f"{name}, diffusers", theirs)
    del peer
    torch.compiler.reset()
    release_memory()

    ours = time_ours(folder, args.device, settings, args.repeats, scratch / "picture.png")
    show(f"{name}, Upslope", ours)
    without_png = (theirs["total"] - theirs["png"]) / (ours["total"] - ours["png"])
    print(f"{name}: {theirs['total'] / ours['total']:.2f}x, or {without_png:.2f}x without the PNGs", flush=True)
    release_memory()

    served = time_server(args.program, folder, args.device, settings, args.repeats)
    share = (ours["denoise"] + ours["decode"]) / served
    print(f"{name}, served: {served * 1e3:.1f} ms each, {share:.1%} of the rate of denoising and decoding", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"{', '.join(MODELS)}, or a folder")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--eager", action="store_true", help="do not compile diffusers")
    parser.add_argument("--keep", type=Path, help="a folder to leave the weights in, which take up to 34 GB a model")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, args, Path(scratch))


if __name__ == "__main__":
    main()
