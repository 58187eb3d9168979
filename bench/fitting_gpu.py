"""Measures jobs under a memory budget on one NVIDIA card, in bf16 on random weights.

For Wan2.1 at 832x480x81, it gives the peaks of a whole 1.3B job with its real text encoder, and times a 14B pass with
and without a budget. For Wan's and FLUX's VAEs, it compares a decode in the least memory with a whole one. For Z-Image
and Qwen-Image, it gives the peaks of a whole job at 1024x1024.
"""

import argparse
import functools
import gc
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pynvml
import torch
from accuracy_gpu import change_json
from common import GIB, upslope, words
from real_models import make
from safetensors.torch import load_file


def watch(program: str, command: str, **flags: object) -> tuple[Any, str]:
    """Runs a command, and returns its JSON and its peaks of GPU memory (from the driver) and anonymous host memory."""
    gc.collect()
    torch.cuda.empty_cache()
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    # The first sample is the baseline, which is this script's own memory.
    on_card, on_host = [pynvml.nvmlDeviceGetMemoryInfo(card).used], [0]
    with subprocess.Popen([program, command, "--json", *words(flags)], stdout=subprocess.PIPE) as running:
        while running.poll() is None:
            on_card.append(pynvml.nvmlDeviceGetMemoryInfo(card).used)
            status = Path(f"/proc/{running.pid}/status").read_text()
            on_host.append(1024 * sum(map(int, re.findall(r"RssAnon:\s*(\d+)", status))))
            time.sleep(0.002)
        report = json.loads(running.communicate()[0])
    return report, f"{(max(on_card) - on_card[0]) / GIB:.2f} GiB on the card, {max(on_host) / GIB:.2f} GiB on the host"


def whole_job(program: str, folder: Path, budget: str = "8GiB") -> None:
    job = {"model": folder, "prompt": "a red ball", "num_inference_steps": 2, "output": folder / "out.safetensors"}
    report, peaks = watch(program, "generate", **job, max_device_memory=budget)
    print(f"a job in {budget}: {report['seconds']['denoise']:.2f} s for two steps, {peaks}", flush=True)


def as_text_to_image(_program: str, folder: Path) -> None:
    change_json(folder / "model_index.json", {"_class_name": "QwenImagePipeline"})


def streamed_pass(program: str, folder: Path) -> None:
    for budget in ("1000GiB", "16GiB"):
        report, peaks = watch(program, "bench", model=folder, stages="denoise", repeats=2, max_device_memory=budget)
        stage = report["stages"]["denoise"]
        print(f"in {budget}: {stage['seconds']:.3f} s, {stage['resident_share']:.0%} resident, {peaks}", flush=True)


def decode_in_strips(program: str, folder: Path, **size: int) -> None:
    latents, whole, strips = (folder / f"{name}.safetensors" for name in ("latents", "whole", "strips"))
    job = {"prompt": "a red ball", "num_inference_steps": 1, "output_type": "latent", **size}
    upslope(program, "generate", model=folder, output=latents, **job)
    decode = {"model": folder, "from_latents": latents}
    refusal = subprocess.run(
        [program, "generate", *words({**decode, "max_device_memory": "1MiB"})], capture_output=True, text=True
    )
    least = re.findall(r"needs (\S+GiB)", refusal.stderr)[0]
    for output, budget in {whole: "1000GiB", strips: least}.items():
        report, peaks = watch(program, "generate", **decode, output=output, max_device_memory=budget)
        print(f"a decode of {size} in {budget}: {report['seconds']['decode']:.2f} s, {peaks}", flush=True)
    difference = load_file(whole)["video"].double() - load_file(strips)["video"].double()
    print(f"strips against the whole: {-10 * difference.square().mean().log10():.1f} dB", flush=True)


MEASURES: dict[str, list[Callable[[str, Path], None]]] = {
    "wan-1.3b": [whole_job, functools.partial(decode_in_strips, width=1280, height=720, num_frames=17)],
    "wan-14b": [streamed_pass],
    "z-image": [whole_job],
    "qwen-image": [as_text_to_image, functools.partial(whole_job, budget="16GiB")],
    "flux-dev": [functools.partial(decode_in_strips, width=1024, height=1024)],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("models", nargs="*", default=list(MEASURES))
    args = parser.parse_args()
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            make(name, Path(folder))
            for measure in MEASURES[name]:
                measure(args.program, Path(folder))


if __name__ == "__main__":
    main()
