"""Times a pass of Z-Image-Turbo, FLUX.2 klein 4B and Qwen-Image against diffusers at 1024x1024 on one NVIDIA card.

The weights are random and in bf16. Upslope's pass is timed exact and in 8 bits.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
from images_gpu import normal
from real_models import make
from timing import at_its_best, compare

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("models", nargs="*", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in args.models or MODELS:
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
