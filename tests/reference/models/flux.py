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


MODELS = {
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
}
