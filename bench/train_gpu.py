"""Times a fine-tuning step against diffusers with PEFT, on one NVIDIA card, and within a smaller card's memory.

Both train a LoRA of rank 32 on the same layers, in bf16 on random weights, with clipping and AdamW. The peer has
cuDNN's attention and the fused optimiser, and each of its blocks is compiled. Each side runs with activation
checkpointing and, where that fits, without. Memory is all that the process takes from the device.
"""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import diffusers as d
import torch
from common import GIB, WAN_1_3B, latent_shape, print_ops, upslope
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers import transformer_flux
from peft import LoraConfig
from timing import at_its_best, median_seconds, normal

RANK = 32
TEXT_TOKENS = 128  # `upslope bench` gives this many to a model that does not pad its text.
PICTURE = {"height": 1024, "width": 1024}
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
JOINT = [*ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]
MLPS = [f"{mlp}.{layer}" for mlp in ("ff", "ff_context") for layer in ("net.0.proj", "net.2")]

Velocity = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def of_wan(model: Any) -> Velocity:
    text = normal(1, 512, 4096)
    return lambda x, sigma: model(x, 1000 * sigma, text)[0]


class DenseGradient(torch.autograd.Function):
    """Passes a tensor on, and makes its gradient contiguous."""

    @staticmethod
    def forward(_context: Any, x: torch.Tensor) -> torch.Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(_context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient.contiguous()


def attention_with_dense_gradient(*qkv: torch.Tensor, **options: Any) -> Any:
    return DenseGradient.apply(dispatch_attention_fn(*qkv, **options))


def of_flux(model: Any) -> Velocity:
    # PyTorch 2.11's cuDNN attention crashes unless the gradients in both kinds of block have the same strides.
    transformer_flux.dispatch_attention_fn = attention_with_dense_gradient
    grid = torch.cartesian_prod(*(torch.arange(side, device=model.device) for side in (1, 64, 64))).float()
    given = {"pooled_projections": normal(1, 768), "img_ids": grid, "txt_ids": grid.new_zeros(512, 3)}
    text = normal(1, 512, 4096)
    return lambda x, sigma: model(x, text, timestep=sigma, guidance=torch.ones_like(sigma), **given)[0]


def of_z_image(model: Any) -> Velocity:
    text = normal(TEXT_TOKENS, 2560)
    return lambda x, sigma: -model([x], 1 - sigma, [text])[0][0]


def of_qwen_image(model: Any) -> Velocity:
    text = normal(1, TEXT_TOKENS, 3584)
    return lambda x, sigma: model(x, text, timestep=sigma, img_shapes=[[(1, 64, 64)]])[0]


@dataclass
class Case:
    size: dict[str, int]
    make: Callable[[], Any]
    velocity_of: Callable[[Any], Velocity]
    latents: tuple[int, ...]
    small_card: str = ""
    targets: list[str] = field(default_factory=ATTENTION.copy)


def wan_case(frames: int, small_card: str = "", **config: int) -> Case:
    size = {"height": 480, "width": 832, "num_frames": frames}
    return Case(size, lambda: d.WanTransformer3DModel(**config), of_wan, tuple(latent_shape(**size)), small_card)


CASES = {
    "wan-1.3b": wan_case(77, "", **WAN_1_3B),
    "wan-14b": wan_case(33, "24GiB"),
    "flux-dev": Case(
        PICTURE, lambda: d.FluxTransformer2DModel(guidance_embeds=True), of_flux, (1, 4096, 64), targets=JOINT + MLPS
    ),
    "z-image": Case(PICTURE, d.ZImageTransformer2DModel, of_z_image, (16, 1, 128, 128), "12GiB"),
    "qwen-image": Case(PICTURE, d.QwenImageTransformer2DModel, of_qwen_image, (1, 4096, 64), "24GiB"),
}


def peer_model(case: Case) -> Any:
    torch.set_default_dtype(torch.bfloat16)  # In fp32 the largest would not fit the card.
    with torch.device("cuda"):
        model = case.make()
        model.add_adapter(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=case.targets))
    torch.set_default_dtype(torch.float32)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or any(part in name for part in model._keep_in_fp32_modules or []):
            parameter.data = parameter.data.float()
    return model


def peer_step(model: Any, case: Case) -> Callable[[], None]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, 1e-4, fused=True)
    clean, velocity_at = normal(*case.latents).float(), case.velocity_of(model)

    def step() -> None:
        optimiser.zero_grad()
        noise, sigma = torch.randn_like(clean), torch.rand(1, device=clean.device)
        with torch.autocast(clean.device.type, torch.bfloat16):
            velocity = velocity_at(torch.lerp(clean, noise, sigma).bfloat16(), sigma)
        torch.nn.functional.mse_loss(velocity.float(), noise - clean).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()

    return step


def run_peer(name: str, checkpoints: bool, repeats: int) -> float:
    case = CASES[name]
    model = peer_model(case)
    if checkpoints:
        model.enable_gradient_checkpointing()
    blocks = [module for module in model.modules() if type(module).__name__ in model._repeated_blocks]
    run = at_its_best(blocks, peer_step(model, case))
    run()
    torch.cuda.empty_cache()  # Release the memory that loading and compiling left cached.
    seconds = median_seconds(run, 0, repeats)
    free, total = torch.cuda.mem_get_info()
    print(f"  diffusers: {seconds:.3f} s in {(total - free) / GIB:.2f} GiB", flush=True)
    return seconds


def time_peer(name: str, checkpoints: bool, repeats: int) -> float:
    """The peer has a process of its own, since PyTorch's idle context would count towards Upslope's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        return worker.submit(run_peer, name, checkpoints, repeats).result()


def time_upslope(program: str, name: str, repeats: int, **flags: object) -> Any:
    flags |= {"model": name, "device": "cuda", "stages": "train", "warmups": 1, "repeats": repeats, "lora_rank": RANK}
    stage = upslope(program, "bench", **CASES[name].size, **flags)["stages"]["train"]
    base = f"quantize_base {stage['quantize_base']}, {stage['resident_share']:.0%} of the blocks resident"
    print(f"  upslope: {stage['seconds']:.3f} s in {stage['peak_memory_bytes'] / GIB:.2f} GiB; {base}", flush=True)
    return stage


def compare(program: str, name: str, repeats: int, with_peer: bool) -> None:
    case = CASES[name]
    print(f"{name}, with checkpointing")
    whole = time_upslope(program, name, repeats)
    print_ops(whole)
    if with_peer:
        print(f"  {time_peer(name, True, repeats) / whole['seconds']:.2f}x")
    if case.small_card:
        print(f"{name}, within {case.small_card}")
        small = time_upslope(program, name, repeats, max_device_memory=case.small_card)
        print(f"  {whole['seconds'] / small['seconds']:.0%} of the speed with the whole card")
    if with_peer and name in ("flux-dev", "z-image"):
        print(f"{name}, without checkpointing")
        plain = time_upslope(program, name, repeats, recompute="none")
        try:
            print(f"  {time_peer(name, False, repeats) / plain['seconds']:.2f}x")
        except torch.OutOfMemoryError:
            print("  diffusers does not fit")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("--models", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no_peer", action="store_true", help="time only Upslope")
    args = parser.parse_args()
    for name in args.models:
        compare(args.program, name, args.repeats, not args.no_peer)
    print(torch.cuda.get_device_name(), "torch", torch.__version__, "cuDNN", torch.backends.cudnn.version())


if __name__ == "__main__":
    main()
