"""Wan-1.3B at 832x480x81 on one NVIDIA card: Upslope beside diffusers, on the same random weights.

accuracy  one step's velocity and a short decode, against diffusers in fp32
speed     a pass and a decode in bf16, the two programs in turn
memory    the whole card's peak during a job, as the driver reports it
"""

import argparse
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pynvml
import torch
from common import GIB, WAN_1_3B, latent_shape, print_ops, upslope
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from safetensors.torch import load_file, save_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoTokenizer, UMT5Config, UMT5EncoderModel

SIZE = {"height": 480, "width": 832, "num_frames": 81}
PROMPT = "a red ball moving left in the snow, " * 6


def make_model(folder: Path) -> None:
    """The transformer and the VAE are of real size. The text encoder is of real width, but shallow."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        parts = {
            "transformer": WanTransformer3DModel(**WAN_1_3B),
            "vae": AutoencoderKLWan(),
            "text_encoder": UMT5EncoderModel(UMT5Config(vocab_size=126, d_model=4096, d_ff=1024, num_layers=1)),
        }
    WanPipeline(
        tokenizer=AutoTokenizer.from_pretrained(Path(__file__).parents[1] / "models/wan-shapes/tokenizer"),
        scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0),
        **{name: part.to(torch.bfloat16) for name, part in parts.items()},
    ).save_pretrained(folder)


def load(folder: Path, dtype: torch.dtype) -> Any:
    pipeline = WanPipeline.from_pretrained(folder, dtype=dtype).to("cuda")
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def accuracy(program: str, folder: Path) -> None:
    torch.backends.cudnn.allow_tf32 = False
    noise = torch.randn(latent_shape(**SIZE), generator=torch.Generator().manual_seed(42))
    short = noise[:, :, :3].contiguous()
    save_file({"latents": short}, folder / "short.safetensors")
    one_step = {"prompt": PROMPT, "num_inference_steps": 1, "guidance_scale": 1, "output_type": "latent", **SIZE}

    def theirs(dtype: torch.dtype) -> dict[str, torch.Tensor]:
        pipeline = load(folder, dtype)
        config = pipeline.vae.config
        mean, std = (torch.tensor(values).view(-1, 1, 1, 1) for values in (config.latents_mean, config.latents_std))
        frames = pipeline.vae.decode((short * std + mean).to("cuda", dtype)).sample.float().cpu()
        velocity = noise - pipeline(latents=noise, **one_step).frames.float().cpu()
        return {"pass": velocity, "decode": frames.permute(0, 2, 3, 4, 1)}

    def ours(dtype: str) -> dict[str, torch.Tensor]:
        output = folder / "out.safetensors"
        where = {"model": folder, "device": "cuda", "dtype": dtype, "output": output}
        upslope(program, "generate", **where, **one_step)
        velocity = noise - load_file(output)["latents"]
        upslope(program, "generate", **where, from_latents=folder / "short.safetensors")
        return {"pass": velocity, "decode": 2 * load_file(output)["video"] - 1}

    exact = theirs(torch.float32)
    for name, results in {"diffusers bf16": theirs(torch.bfloat16), "bf16": ours("bf16"), "fp32": ours("fp32")}.items():
        errors = (f"{part} {(results[part] - value).norm() / value.norm():.2e}" for part, value in exact.items())
        print(f"error of {name}:", ", ".join(errors), flush=True)


def median_seconds(work: Callable[[], object], warmups: int, repeats: int) -> float:
    times = []
    for _ in range(warmups + repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warmups:])


def speed(program: str, folder: Path) -> None:
    pipeline = load(folder, torch.bfloat16)
    latents = torch.randn(latent_shape(**SIZE), device="cuda", dtype=torch.bfloat16)
    timestep, text = torch.tensor([500], device="cuda"), torch.randn(1, 512, 4096, device="cuda", dtype=torch.bfloat16)
    for block in pipeline.transformer.blocks:
        block.compile()
    torch.backends.cudnn.benchmark = True

    def peer_pass() -> None:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            pipeline.transformer(latents, timestep, text)

    def compare(name: str, peer: Callable[[], object], rounds: int, **runs: int) -> None:
        ours, theirs = [], []
        for _ in range(rounds):
            theirs.append(median_seconds(peer, **runs))
            stage = upslope(program, "bench", model=folder, device="cuda", stages=name, **runs, **SIZE)["stages"][name]
            ours.append(stage["seconds"])
            print(f"{name}: {ours[-1] * 1e3:.1f} ms against {theirs[-1] * 1e3:.1f} ms", flush=True)
        print(f"{name}: {statistics.median(theirs) / statistics.median(ours):.2f}x, {stage['tflops']:.0f} TFLOP/s")
        print_ops(stage)

    # Several seconds each, so that the card has settled at its power limit.
    compare("denoise", peer_pass, rounds=3, warmups=3, repeats=7)
    compare("decode", lambda: pipeline.vae.decode(latents), rounds=1, warmups=1, repeats=3)
    print("with diffusers' weights channels last:")
    for parameter in pipeline.vae.parameters():
        if parameter.ndim == 5:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last_3d)
    compare("decode", lambda: pipeline.vae.decode(latents), rounds=1, warmups=1, repeats=3)


def memory(program: str, folder: Path) -> None:
    torch.cuda.empty_cache()
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    for prompts, frames in [(1, 17), (1, 81), (2, 81)]:
        (folder / "prompts.txt").write_text(f"{PROMPT}\n" * prompts)
        files = {"model": folder, "prompt_file": folder / "prompts.txt", "output": folder / "out.safetensors"}
        flags = {**files, **SIZE, "num_frames": frames, "num_inference_steps": 3, "device": "cuda"}
        samples = [pynvml.nvmlDeviceGetMemoryInfo(card).used]  # this script's own share comes first
        running = threading.Thread(target=upslope, args=(program, "generate"), kwargs=flags)
        running.start()
        while running.is_alive():
            samples.append(pynvml.nvmlDeviceGetMemoryInfo(card).used)
            time.sleep(0.002)
        print(f"peak of {prompts} x {frames} frames: {(max(samples) - samples[0]) / GIB:.2f} GiB", flush=True)


def main() -> None:
    parts = {"memory": memory, "accuracy": accuracy, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("parts", nargs="*", choices=parts)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    print(torch.cuda.get_device_name(), "torch", torch.__version__, "cuDNN", torch.backends.cudnn.version())
    with tempfile.TemporaryDirectory() as folder:
        make_model(Path(folder))
        for name in args.parts or parts:
            parts[name](args.program, Path(folder))


if __name__ == "__main__":
    main()
