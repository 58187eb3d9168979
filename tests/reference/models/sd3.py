"""Stable Diffusion 3 and 3.5."""

import diffusers as d
import transformers as t
from parts import EDIT, INPAINT, PICTURE, clip_text, clip_tokenizer, image_vae, t5, t5_tokenizer


def sd3(later):
    return d.StableDiffusion3Pipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=image_vae(),
        text_encoder=clip_text(t.CLIPTextModelWithProjection, 14, "quick_gelu"),
        tokenizer=clip_tokenizer("<|endoftext|>"),
        text_encoder_2=clip_text(t.CLIPTextModelWithProjection, 18, "gelu"),
        tokenizer_2=clip_tokenizer("!"),
        text_encoder_3=None if later else t5(),
        tokenizer_3=None if later else t5_tokenizer(),
        transformer=d.SD3Transformer2DModel(
            sample_size=8,
            num_layers=3,
            attention_head_dim=12,
            num_attention_heads=3,
            joint_attention_dim=38,
            caption_projection_dim=36,
            pooled_projection_dim=26,
            pos_embed_max_size=10,
            **({"qk_norm": "rms_norm", "dual_attention_layers": (0, 1)} if later else {}),
        ),
    )


MODELS = {
    "sd3-odd": lambda: sd3(later=False),
    "sd35-odd": lambda: sd3(later=True),
}
JOBS = {
    "sd3-odd": {
        "guided": {**PICTURE, "guidance_scale": 4.0, "negative_prompt": "grass"},
        "no_t5": {**PICTURE, "guidance_scale": 1.0, "text_encoder_3": "none"},
    },
    "sd35-odd": {"guided": {**PICTURE, "guidance_scale": 4.0}},
    "sd35-odd-editing": {
        "picture": {**EDIT, "model": "sd35-odd"},
        "inpainting": {**INPAINT, "model": "sd35-odd", "strength": 0.75, "guidance_scale": 4.0},
        "defaults": {"model": "sd35-odd", "prompt": "a ball", "image": "inputs/other.png", "strength": 0.05}
        | {"max_sequence_length": 19},
    },
}
