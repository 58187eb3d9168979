"""Times a pass of each model against compiled diffusers on one NVIDIA card, on random weights.

Pictures are 1024x1024, and Wan's clip is 832x480x81. Each of the `--peers` is set beside its like:

bf16         Upslope's exact pass, and its pass in 8 bits
fp8          diffusers with torchao's fp8 linear layers, against Upslope's, with attention in 16 bits and in 8
fp8-untuned  the same without torchao's search for each kernel's best block sizes, which is slow to compile

`accelerate` times a step of diffusers' own FLUX and Wan pipelines after upslope.accelerate(), against `upslope bench`.
It needs the Python package on PYTHONPATH.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch._inductor.config
from common import GIB, WAN_SIZE, latent_shape
from common import upslope as run_program
from real_models import make
from timing import at_its_best, compare, median_seconds, normal, release_memory

# The blocks of diffusers' transformer, and a function that runs its pass.
Pass = tuple[list[Any], Callable[[], object]]


def wan(model: Any, text: int) -> Pass:
    inputs = (normal(*latent_shape(**WAN_SIZE)), torch.tensor([500], device="cuda"), normal(1, text, 4096))
    return list(model.blocks), lambda: model(*inputs)


def flux(model: Any, text: int) -> Pass:
    inputs = (normal(1, 4096, 64), normal(1, text, 4096), normal(1, 768), normal(1).abs())
    ids = (torch.randint(64, (4096, 3), device="cuda").float(), torch.zeros(text, 3, device="cuda"))
    guidance = normal(1).abs()
    return [*model.transformer_blocks, *model.single_transformer_blocks], lambda: model(*inputs, *ids, guidance)


def z_image(model: Any, text: int) -> Pass:
    inputs = ([normal(16, 1, 128, 128)], torch.tensor([0.5], device="cuda"), [normal(text, 2560)])
    return [*model.noise_refiner, *model.context_refiner, *model.layers], lambda: model(*inputs)


def klein(model: Any, text: int) -> Pass:
    inputs = (normal(1, 4096, 128), normal(1, text, 7680), normal(1).abs())
    ids = {"img_ids": torch.randint(64, (4096, 4), device="cuda"), "txt_ids": torch.zeros(text, 4, device="cuda")}
    return [*model.transformer_blocks, *model.single_transformer_blocks], lambda: model(*inputs, **ids)


def qwen_image(model: Any, text: int) -> Pass:
    inputs = (normal(1, 4096, 64), normal(1, text, 3584))
    more = {"timestep": normal(1).abs(), "img_shapes": [[(1, 64, 64)]]}
    return list(model.transformer_blocks), lambda: model(*inputs, **more)


class Model(NamedTuple):
    pipeline: str  # This is its name in real_models.
    pass_of: Callable[[Any, int], Pass]
    text_tokens: int
    runs: int = 15  # So many warm-ups let the card settle at its power limit, and as many passes are timed.


MODELS = {
    "wan-1.3b": Model("wan-1.3b", wan, 512, runs=5),
    "flux-dev": Model("flux-dev", flux, 512),
    "z-image-turbo": Model("z-image", z_image, 64),
    "klein-4b": Model("klein-4b", klein, 512),
    "qwen-image": Model("qwen-image", qwen_image, 64),
}

EIGHT_BITS = {"in 8 bits": {"quantize": "fp8"}}
FP8_PRODUCTS = {"with fp8 products": {"quantize": "fp8", "attention_bits": 16}}
# The flags of the passes that each peer is compared with.
PEERS: dict[str, dict[str, Any]] = {
    "bf16": {"exact": {}} | EIGHT_BITS,
    "fp8": FP8_PRODUCTS | EIGHT_BITS,
    "fp8-untuned": FP8_PRODUCTS | EIGHT_BITS,
}


def quantize_blocks(blocks: list[Any]) -> None:
    """Gives their linear layers fp8 weights and activations with a scale for each row, as Upslope's have."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    for block in blocks:
        quantize_(block, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False))


def make_peer(model: Model, peer: str) -> Callable[[], None]:
    blocks, work = model.pass_of(make(model.pipeline).transformer, model.text_tokens)
    if peer != "bf16":
        quantize_blocks(blocks)
    return at_its_best(blocks, work)


def compare_passes(program: str, name: str, peer: str, rounds: int) -> None:
    model = MODELS[name]
    variants = {f"{name} {variant}, beside {peer}": flags for variant, flags in PEERS[peer].items()}
    flags = {"model": name, "max_sequence_length": model.text_tokens, "warmups": model.runs, "repeats": model.runs}
    # torchao recommends these. It would set them itself, but then for the peers that follow too.
    tuning = dict.fromkeys(("coordinate_descent_tuning", "coordinate_descent_check_all_directions"), peer == "fp8")
    with torch._inductor.config.patch(tuning):
        compare(program, functools.partial(make_peer, model, peer), variants, rounds, stages="denoise", **flags)
    torch.compiler.reset()
    release_memory()


def used_bytes() -> int:
    release_memory()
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
    # Wan's encoder gives zeros after the prompt, and `upslope bench` has one of 128 tokens.
    padded = torch.nn.functional.pad(text[:, :128], (0, 0, 0, 384))
    picture = {"prompt_embeds": text, "pooled_prompt_embeds": normal(1, 768), "height": 1024, "width": 1024}
    clip = {"prompt_embeds": padded, "guidance_scale": 1, **WAN_SIZE}
    for name, job in (("flux-dev", picture), ("wan-1.3b", clip)):
        steps = MODELS[name].runs
        step, notes = accelerated_step(make(name), steps, **job)
        release_memory()
        runs = {"stages": "denoise", "warmups": steps, "repeats": steps, "max_sequence_length": 512}
        own = run_program(program, "bench", device="cuda", model=name, **runs)["stages"]["denoise"]["seconds"]
        print(f"accelerate, {name}: {step * 1e3:.1f} ms against bench's {own * 1e3:.1f} ms: {step / own:.3f}x; {notes}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("models", nargs="*", choices=[*MODELS, "accelerate"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=["bf16"])
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in args.models or MODELS:
        if name == "accelerate":
            accelerate(args.program)
            continue
        for peer in args.peers:
            compare_passes(args.program, name, peer, args.rounds)


if __name__ == "__main__":
    main()
