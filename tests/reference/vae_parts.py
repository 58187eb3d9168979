"""Builds a tiny random VAE of each of diffusers' classes. The caller seeds PyTorch, and may override any config key."""

import diffusers
import torch
from common import disturb_norms


def image_config(latent_channels):
    return {
        "latent_channels": latent_channels,
        "block_out_channels": (3, 6, 6, 9),
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
        "layers_per_block": 1,
        "norm_num_groups": 3,
    }


def causal_config(z_dim):
    return {
        "z_dim": z_dim,
        "num_res_blocks": 1,
        "latents_mean": [round(value, 3) for value in (0.5 * torch.randn(z_dim)).tolist()],
        "latents_std": [round(value, 3) for value in (0.5 + torch.rand(z_dim)).tolist()],
    }


@torch.no_grad()
def finished(vae):
    """Rounds the weights to bf16, so that they can be stored in it."""
    disturb_norms(vae)
    for tensor in vae.state_dict().values():
        tensor.copy_(tensor.bfloat16())
    return vae.eval()


def kl(latent_channels=16, **config):
    own = {"scaling_factor": 0.7, "shift_factor": 0.2, "use_quant_conv": False, "use_post_quant_conv": False}
    return finished(diffusers.AutoencoderKL(**image_config(latent_channels) | own | config))


def flux2(latent_channels=5, **config):
    vae = diffusers.AutoencoderKLFlux2(**image_config(latent_channels) | {"batch_norm_eps": 0.03} | config)
    vae.bn.running_mean.normal_(0, 0.5)
    vae.bn.running_var.uniform_(0.3, 3)
    return finished(vae)


def wan(z_dim=16, **config):
    return finished(
        diffusers.AutoencoderKLWan(**causal_config(z_dim) | {"base_dim": 4, "dim_mult": [1, 1, 2, 2]} | config)
    )


def qwen_image(z_dim=16, **config):
    own = {"base_dim": 4, "dim_mult": [1, 1, 2, 2]}
    return finished(diffusers.AutoencoderKLQwenImage(**causal_config(z_dim) | own | config))


def qwen_image21(z_dim=6, **config):
    own = {"base_dim": 4, "decoder_base_dim": 5, "dim_mult": [1, 1, 2, 2, 2]}
    return finished(diffusers.AutoencoderKLQwenImage21(**causal_config(z_dim) | own | config))
