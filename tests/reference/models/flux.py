"""FLUX.1."""

import diffusers as d
import transformers as t
from parts import EDIT, INPAINT, PICTURE, PROMPT, clip_text, clip_tokenizer, image_vae, t5, t5_tokenizer


def flux(dev):
    return d.FluxPipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(shift=3.0 if dev else 1.0, use_dynamic_shifting=dev),
        vae=image_vae(),
        text_encoder=clip_text(t.CLIPTextModel, 14, "quick_gelu"),
        tokenizer=clip_tokenizer("<|endoftext|>"),
        text_encoder_2=t5(),
        tokenizer_2=t5_tokenizer(),
        transformer=d.FluxTransformer2DModel(
            num_layers=2 if dev else 1,
            num_single_layers=3 if dev else 1,
            attention_head_dim=10,
            num_attention_heads=3,
            joint_attention_dim=38,
            pooled_projection_dim=14,
            guidance_embeds=dev,
            axes_dims_rope=(2, 4, 4),
        ),
    )


def editing(pipeline, vae_widths, in_channels):
    """The picture's tokens matter more than in a newly initialised transformer, whose attention is nearly uniform."""
    parts = flux(dev=True).components
    transformer = d.FluxTransformer2DModel(
        in_channels=in_channels,
        out_channels=20,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=6,
        num_attention_heads=3,
        joint_attention_dim=38,
        pooled_projection_dim=14,
        guidance_embeds=True,
        axes_dims_rope=(2, 2, 2),
    )
    for name, parameter in transformer.named_parameters():
        if name.endswith(
            ("norm_q.weight", "to_v.weight", "to_out.0.weight", "norm1.linear.weight", "norm.linear.weight")
        ):
            parameter.mul_(3)
    vae = d.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * len(vae_widths),
        up_block_types=["UpDecoderBlock2D"] * len(vae_widths),
        block_out_channels=vae_widths,
        norm_num_groups=1,
        latent_channels=5,
        scaling_factor=1.3,
        shift_factor=0.11,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )
    vae.encoder.conv_out.weight[:5].mul_(4)
    transformer.x_embedder.weight.mul_(3)
    parts |= {"transformer": transformer, "vae": vae}
    return pipeline(**{name: part for name, part in parts.items() if part is not None})


# Kontext scales its picture to a megapixel, so its VAE is narrow and has a fifth level.
KONTEXT = {**PICTURE, "model": "flux-kontext-odd", "image": "inputs/wide.png", "num_inference_steps": 2}
MODELS = {
    "flux-kontext-odd": lambda: editing(d.FluxKontextPipeline, [3, 3, 4, 4, 6], 20),
    "flux-fill-odd": lambda: editing(d.FluxFillPipeline, [3, 4, 6, 6], 296),
    "flux-odd": lambda: flux(dev=True),
    "flux-schnell-odd": lambda: flux(dev=False),
}
JOBS = {
    "flux-odd": {
        "embedded": {**PICTURE, "guidance_scale": 2.5},
        "true_cfg": {**PICTURE, "guidance_scale": 3.5, "negative_prompt": "grass", "true_cfg_scale": 2.0, "seed": 3},
        "long": {**PICTURE, "prompt": PROMPT * 9, "guidance_scale": 3.5, "height": 16, "width": 16},
    },
    "flux-schnell-odd": {"plain": {**PICTURE, "num_inference_steps": 4, "guidance_scale": 0.0}},
    "flux-odd-editing": {
        "picture": {**EDIT, "model": "flux-odd"},
        "inpainting": {**INPAINT, "model": "flux-odd", "negative_prompt": "grass", "true_cfg_scale": 2.0},
        "whole_strength": {**INPAINT, "model": "flux-schnell-odd", "strength": 1.0, "num_inference_steps": 2},
    },
    "flux-kontext-odd": {
        "true_cfg": {**KONTEXT, "max_area": 18000, "negative_prompt": "grass", "true_cfg_scale": 2.0},
        "no_picture": {**PICTURE, "max_area": 9000},
    },
    "flux-kontext-odd-inpainting": {
        "inpainting": {**KONTEXT, "mask": "inputs/wide-mask.png", "num_inference_steps": 3, "strength": 0.6},
    },
    "flux-fill-odd": {
        "whole": INPAINT,
        "strength": {**INPAINT, "strength": 0.6, "guidance_scale": 4.0, "height": 32, "width": 48, "seed": 3},
    },
}
EVERY = {"flux-kontext-odd": 23, "flux-kontext-odd-inpainting": 1009}
