"""Writes a tiny VAE of each kind, in diffusers' layout and as a single file, with diffusers' results for it."""

import argparse
import copy
from functools import partial
from pathlib import Path

import torch
import vae_parts
from common import save_results, seeded
from diffusers import Flux2KleinPipeline
from make_layouts import IMAGE_VAE, recipe, stored, wan2_2_vae, wan_vae
from safetensors.torch import save_file

FLUX2_VAE = IMAGE_VAE | {"^quant_conv": "encoder.quant_conv", "^post_quant_conv": "decoder.post_quant_conv"}
SMALL_DECODER = {"decoder_block_out_channels": (3, 3, 6, 6), "layers_per_block": 2}

# Each has its builder, the names in its single file, and the shape of its pixels: channels, frames, height and width.
VAES = {
    "kl": (partial(vae_parts.kl, 5), IMAGE_VAE, (3, 1, 40, 24)),
    "flux2": (vae_parts.flux2, {}, (3, 1, 48, 16)),
    "flux2-small": (partial(vae_parts.flux2, **SMALL_DECODER), FLUX2_VAE, (3, 1, 16, 48)),
    "wan": (partial(vae_parts.wan, 5, dim_mult=[1, 1, 1, 1]), wan_vae(1), (3, 5, 24, 8)),
    "qwen-image": (partial(vae_parts.qwen_image, 5), wan_vae(1), (3, 1, 40, 24)),
    "qwen-image21": (vae_parts.qwen_image21, wan2_2_vae(1), (4, 1, 48, 16)),
}


def statistics(vae, latents):
    """The mean and the deviation by which the VAE's pipelines normalise these latents."""
    config = vae.config
    if hasattr(vae, "bn"):
        patches = Flux2KleinPipeline._patchify_latents(latents)
        both = (vae.bn.running_mean, torch.sqrt(vae.bn.running_var + config.batch_norm_eps))
        return [Flux2KleinPipeline._unpatchify_latents(x.view(1, -1, 1, 1).expand_as(patches)) for x in both]
    if "z_dim" in config:
        return [latents.new_tensor(x).view(1, -1, 1, 1, 1) for x in (config.latents_mean, config.latents_std)]
    return config.shift_factor, 1 / config.scaling_factor


def results(vae, pixels, latents, dtype):
    vae = copy.deepcopy(vae).to(dtype)
    pixels, latents = (x.to(dtype) if "z_dim" in vae.config else x[:, :, 0].to(dtype) for x in (pixels, latents))
    mean, deviation = statistics(vae, latents)
    posterior = vae.encode(pixels).latent_dist
    decoded = vae.decode(latents * deviation + mean).sample
    return {
        "mean": (posterior.mean - mean) / deviation,
        "deviation": posterior.std / deviation,
        "decoder": (decoded / 2 + 0.5).clamp(0, 1).movedim(1, -1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "data")
    output = parser.parse_args().output
    torch.set_grad_enabled(False)
    for name, (build, single_names, shape) in VAES.items():
        torch.manual_seed(0)
        vae, folder = build(), output / "vaes" / name
        halved = copy.deepcopy(vae).to(torch.bfloat16)
        halved.save_pretrained(folder / "vae")
        state = halved.state_dict()
        if name == "qwen-image21":  # ComfyUI keeps an axis of time in these kernels.
            state = {key: x.unsqueeze(2) if "conv" in key and x.dim() == 4 else x for key, x in state.items()}
        state = {key: torch.atleast_1d(x) for key, x in state.items()}
        single = {key: stored(state, *entry) for key, entry in recipe(state, single_names).items()}
        save_file(single, folder / "single.safetensors")

        pixels = seeded(1, *shape, seed=1).tanh()
        frames = pixels if "z_dim" in vae.config else pixels[:, :, 0]
        size = vae.encode(frames).latent_dist.mean.shape
        latents = seeded(1, size[1], (shape[1] + 3) // 4, *size[-2:], seed=2)
        inputs = {"pixels": pixels[0].movedim(0, -1), "latents": latents}
        save_results(folder / "results.safetensors", inputs, partial(results, vae, pixels, latents))


if __name__ == "__main__":
    main()
