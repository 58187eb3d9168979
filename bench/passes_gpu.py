"""Times a pass of Z-Image-Turbo, FLUX.2 klein 4B and Qwen-Image against diffusers at 1024x1024 on one NVIDIA card.

The weights are random and in bf16. Upslope's pass is timed exact and in 8 bits.

`accelerate` times a step of diffusers' own FLUX and Wan pipelines after upslope.accelerate(), against `upslope bench`.
It needs the Python package on PYTHONPATH.
"""

import argparse
import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
from common import GIB
from common import upslope as run_program
from images_gpu import normal
from real_models import make
from timing import at_its_best, compare, median_seconds

Peer = Callable[[], None]


def z_image(text: int) -> Peer:
    model = make("z-image").transformer
    inputs = ([normal(16, 1, 128, 128)], torch.tensor([0.5], device="cuda"), [normal(text, 2560)])
    return at_its_best([*model.noise_refiner, *model.context_refiner, *model.layers], lambda: model(*inputs))


def klein(text: int) -> Peer:
    model = make("klein-4b").transformer
    inputs = (normal(1, 4096, 128), normal(1, text, 7680), normal(1).abs())
    ids = {"img_ids": torch.randint(64, (4096, 4), device="cuda"), "txt_ids": torch.zeros(text, 4, device="cuda")}
    return at_its_best([*model.transformer_blocks, *model.single_transformer_blocks], lambda: model(*inputs, **ids))


def qwen_image(text: int) -> Peer:
    model = make("qwen-image").transformer
    inputs = (normal(1, 4096, 64), normal(1, text, 3584))
    more = {"timestep": normal(1).abs(), "img_shapes": [[(1, 64, 64)]]}
    return at_its_best(model.transformer_blocks, lambda: model(*inputs, **more))


# Each model's peer, and its tokens of text.
MODELS: dict[str, tuple[Callable[[int], Peer], int]] = {
    "z-image-turbo": (z_image, 64),
    "klein-4b": (klein, 512),
    "qwen-image": (qwen_image, 64),
}


def used_bytes() -> int:
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return total - free


def accelerated_step(pipeline: Any, steps: int, **job: Any) -> tuple[float, str]:
    """Returns the seconds of one step, from two jobs of different lengths, and a line on the start and the memory."""
    import upslope

    for name in pipeline.components:
        if name.startswith("text_encoder"):
            setattr(pipeline, name, None)
    weights = sum(x.nbytes for x in pipeline.transformer.parameters())
    others = used_bytes() - weights
    upslope.accelerate(pipeline)

    def seconds(count: int, repeats: int) -> float:
        return median_seconds(lambda: pipeline(**job, num_inference_steps=count, output_type="latent"), 0, repeats)

    first = seconds(1, 1)
    seconds(steps, 1)  # The card settles at its power limit.
    step = (seconds(2 * steps, 3) - seconds(steps, 3)) / steps
    held = (used_bytes() - others) / GIB
    return (
        step,
        f"loading and the first step {first:.1f} s; {held:.1f} GiB on the card for {weights / GIB:.1f} of weights",
    )


def accelerate(program: str) -> None:
    text = normal(1, 512, 4096)
    padded = torch.nn.functional.pad(text[:, :32], (0, 0, 0, 480))  # Wan's encoder gives zeros after the prompt.
    flux = {"prompt_embeds": text, "pooled_prompt_embeds": normal(1, 768), "height": 1024, "width": 1024}
    wan = {"prompt_embeds": padded, "height": 480, "width": 832, "num_frames": 81, "guidance_scale": 1}
    for name, steps, job in (("flux-dev", 15, flux), ("wan-1.3b", 5, wan)):
        step, notes = accelerated_step(make(name), steps, **job)
        used_bytes()  # The pipeline must leave the card before the program's turn.
        runs = {"stages": "denoise", "warmups": steps, "repeats": steps, "max_sequence_length": 512}
        own = run_program(program, "bench", device="cuda", model=name, **runs)["stages"]["denoise"]["seconds"]
        print(f"accelerate, {name}: {step * 1e3:.1f} ms against bench's {own * 1e3:.1f} ms: {step / own:.3f}x; {notes}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("models", nargs="*", choices=[*MODELS, "accelerate"])
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in args.models or MODELS:
        if name == "accelerate":
            accelerate(args.program)
            continue
        peer_for, text = MODELS[name]
        variants: dict[str, dict[str, Any]] = {name: {}, f"{name} in 8 bits": {"quantize": "fp8"}}
        runs = {"stages": "denoise", "warmups": 15, "repeats": 15}
        compare(
            args.program,
            functools.partial(peer_for, text),
            variants,
            args.rounds,
            model=name,
            max_sequence_length=text,
            **runs,
        )
        torch.compiler.reset()


if __name__ == "__main__":
    main()
