"""Qwen-Image and its editing models."""

import diffusers as d
import qwen_parts
import vae_parts
from parts import EDIT, INPAINT, PICTURE, PROMPT


def components(vae, **transformer):
    dynamic = {"use_dynamic_shifting": True, "max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}
    tower = {"patch_size": 4, "window_size": 16, "depth": 2, "hidden_size": 8}
    sizes = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 8, "axes_dims_rope": (2, 4, 2)}
    sizes |= {"in_channels": 20, "out_channels": 5, "joint_attention_dim": 24}
    return {
        "scheduler": d.FlowMatchEulerDiscreteScheduler(**dynamic),
        "text_encoder": qwen_parts.qwen2_5_vl(vision=tower, num_hidden_layers=1),
        "tokenizer": qwen_parts.tokenizer(),
        "vae": vae_parts.qwen_image(5, **vae),
        "transformer": qwen_parts.randomised(d.QwenImageTransformer2DModel(**sizes | transformer)),
    }


def editor(pipeline, **transformer):
    """The pipelines scale each picture to a megapixel, so this VAE is narrow, and has a level more."""
    vae = {"base_dim": 3, "dim_mult": [1, 1, 1, 2, 2], "temperal_downsample": [False] * 4}
    parts = components(vae, **transformer)
    return pipeline(**parts, processor=qwen_parts.processor(parts["text_encoder"]))


GUIDED = {"negative_prompt": "grass"}
REFERENCE = {"prompt": PROMPT, "image": "photo.png", "height": 96, "width": 160, "num_inference_steps": 2}

MODELS = {
    # With three channels, some pixel's RMS is nearly 0, and its norm magnifies rounding by a factor of chance.
    "qwen-image-odd": lambda: d.QwenImagePipeline(**components({"base_dim": 5})),
    "qwen-edit-odd": lambda: editor(d.QwenImageEditPipeline),
    "qwen-edit-2511-odd": lambda: editor(d.QwenImageEditPlusPipeline, zero_cond_t=True),
}
JOBS = {
    "qwen-image-odd": {
        "cut": PICTURE,
        "guided": {**PICTURE, **GUIDED, "max_sequence_length": 60, "height": 64, "seed": 3},
        "empty_negative": {**PICTURE, "negative_prompt": "", "true_cfg_scale": 2.5},
        "lightning": {**PICTURE, "num_inference_steps": 4, "sampler": "euler", "flow_shift": 3.0},
    },
    "qwen-image-odd-editing": {
        "picture": {**EDIT, "model": "qwen-image-odd"},
        "inpainting": {**INPAINT, **GUIDED, "model": "qwen-image-odd"},
    },
    "qwen-edit-odd": {"one": REFERENCE},
    "qwen-edit-2511-odd": {"two": {**REFERENCE, **GUIDED, "image": ["photo.png", "inputs/other.png"]}},
}
