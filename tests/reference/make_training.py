"""Remakes tests/data/training*: ten steps of fine-tuning in PyTorch with diffusers and PEFT, and their data."""

import argparse
import math
from functools import partial
from pathlib import Path

import torch
from common import seeded
from diffusers import WanPipeline, WanTransformer3DModel
from diffusers.optimization import get_scheduler
from draws import DROPS, NOISE, ORDER, draw_bits, first_values, fraction, quantile_at
from peft import LoraConfig
from safetensors.torch import save_file

STEPS, CLIPS_IN_A_STEP, SEED, SHIFT, DROPOUT = 10, 2, 7, 3.0, 0.25
RANK, ALPHA, TARGETS = 3, 6, ["to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj"]
RUNS = {  # Each run has a learning rate, its schedule, a weighting scheme and a max_grad_norm.
    "lora": (1e-2, "cosine", "uniform", 0.05),
    "full": (1e-3, "linear", "logit_normal", 1.0),
}
CAPTION = "a red ball moving left in the snow"
draw = partial(draw_bits, SEED)


def add_adapters(model):
    model.add_adapter(LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=TARGETS))
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            down = layer.lora_A["default"].weight.data
            down.copy_(first_values(name, down, SEED))


def loss_at(place, model, vae, clips, weighting):
    epoch, index = divmod(place, len(clips))
    latents, text = clips[sorted(range(len(clips)), key=lambda i: draw(ORDER, epoch * len(clips) + i))[index]]
    mean, deviation = (torch.tensor(values).view(-1, 1, 1, 1) for values in (vae.latents_mean, vae.latents_std))
    clean = ((latents - mean) / deviation)[None]
    noise = seeded(*clean.shape, seed=draw(NOISE, place) % 2**32)
    u = quantile_at(SEED, place, weighting == "logit_normal")
    level = 1 - math.floor(1000 * u) / 1000
    sigma = SHIFT * level / (1 + (SHIFT - 1) * level)
    padded = torch.zeros(1, 512, text.shape[1])
    if fraction(draw(DROPS, place)) >= DROPOUT:
        padded[0, : len(text)] = text
    velocity = model((1 - sigma) * clean + sigma * noise, torch.tensor([1000 * sigma]), padded)[0]
    return torch.nn.functional.mse_loss(velocity.float(), noise - clean)


def train(folder, vae, clips, run, in_bf16):
    """Returns the losses, the gradient norms, and the change in all trained tensors, in the order of their names."""
    rate, schedule, weighting, longest = RUNS[run]
    model = WanTransformer3DModel.from_pretrained(folder / "transformer").float()
    if run == "lora":
        add_adapters(model)
    trained = [parameter for _, parameter in sorted(model.named_parameters()) if parameter.requires_grad]
    start = torch.nn.utils.parameters_to_vector(trained).detach()
    optimiser = torch.optim.AdamW(trained, rate, weight_decay=0.1)
    scheduler = get_scheduler(schedule, optimiser, num_warmup_steps=2, num_training_steps=STEPS)
    losses, norms = torch.zeros(STEPS), torch.zeros(STEPS)
    for step in range(STEPS):
        optimiser.zero_grad()
        for place in range(step * CLIPS_IN_A_STEP, (step + 1) * CLIPS_IN_A_STEP):
            with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
                loss = loss_at(place, model, vae, clips, weighting) / CLIPS_IN_A_STEP
            loss.backward()
            losses[step] += loss.item()
        norms[step] = torch.nn.utils.clip_grad_norm_(trained, longest)
        optimiser.step()
        scheduler.step()
    return {"loss": losses, "grad_norm": norms, "change": torch.nn.utils.parameters_to_vector(trained).detach() - start}


def write_as_fastvideo(clips, path):
    """Writes the clips with FastVideo's columns, in one row group. The last clip is in fp16."""
    import pyarrow as pa  # It is imported after PyTorch, which needs a newer C++ library than pyarrow would load.
    import pyarrow.parquet as pq

    rows = []
    for i, clip in enumerate(clips):
        row = {"id": f"clip{i}"}
        for name, tensor in zip(("vae_latent", "text_embedding"), clip, strict=True):
            array = (tensor.half() if i == len(clips) - 1 else tensor).numpy()
            row |= {f"{name}_bytes": array.tobytes(), f"{name}_shape": array.shape, f"{name}_dtype": str(array.dtype)}
        row |= {"file_name": f"clip{i}", "caption": "", "media_type": "video", "width": 48, "height": 48}
        rows.append(row | {"num_frames": 9, "duration_sec": 9 / 16, "fps": 16.0})
    pq.write_table(pa.Table.from_pylist(rows), path, compression="zstd")


@torch.no_grad()
def preprocessed(pipeline):
    frames = torch.randint(256, (5, 16, 32, 3), generator=torch.Generator().manual_seed(1)).float()
    latents = pipeline.vae.encode(frames.permute(3, 0, 1, 2)[None] / 127.5 - 1).latent_dist.mean[0]
    text = pipeline.encode_prompt(CAPTION, do_classifier_free_guidance=False)[0][0]
    return {"frames": frames, "encoded.latents": latents, "encoded.text": text[text.abs().sum(1) > 0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    output = parser.parse_args().output
    pipeline = WanPipeline.from_pretrained(output / "wan-odd", dtype=torch.float32)
    stored = preprocessed(pipeline)
    width = pipeline.transformer.config.text_dim
    clips = [  # Each clip has 27 tokens.
        ((2 * seeded(16, 3, 6, 6, seed=i)).half().float(), seeded(4 + i, width, seed=10 + i).half().float())
        for i in range(3)
    ]
    for i, (latents, text) in enumerate(clips):
        stored |= {f"latents.{i}": latents, f"text.{i}": text}
    for run in RUNS:
        exact, rough = (train(output / "wan-odd", pipeline.vae.config, clips, run, half) for half in (False, True))
        for name, result in exact.items():
            error = (rough[name] - result).norm() / result.norm()
            stored |= {f"{run}.{name}": result, f"{run}.{name}.bf16": error.view(1)}
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, output / "training.safetensors")
    write_as_fastvideo(clips, output / "training.parquet")


if __name__ == "__main__":
    main()
