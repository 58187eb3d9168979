"""Qwen-Image-2.1."""

import diffusers as d
import qwen_parts
import torch
import vae_parts
from parts import PROMPT


def qwen_image21():
    encoder = qwen_parts.qwen3_vl(vision={"patch_size": 16, "hidden_size": 8, "temporal_patch_size": 1})
    sizes = {"num_layers": 3, "num_attention_heads": 3, "attention_head_dim": 10, "axes_dims_rope": (2, 4, 4)}
    transformer = d.QwenImage21Transformer2DModel(
        in_channels=6, out_channels=6, context_in_dim=24, mlp_ratio=2, eps=0.01, **sizes
    )
    qwen_parts.randomised(transformer)
    with torch.no_grad():
        transformer.txt_in.text_norm.weight -= 1
        transformer.modulation[1].weight *= 3  # Gates near 1 let the prefix matter, and tanh bend.
    shifts = {"base_image_seq_len": 4, "max_image_seq_len": 64, "max_shift": 0.9, "shift_terminal": 0.02}
    return d.QwenImage21Pipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **shifts),
        vae=vae_parts.qwen_image21(base_dim=3, decoder_base_dim=4),
        text_encoder=encoder,
        processor=qwen_parts.processor(encoder),
        transformer=transformer,
    )


STEPS = {"prompt": PROMPT, "num_inference_steps": 3}
MODELS = {"qwen-image21-odd": qwen_image21}
JOBS = {
    "qwen-image21-odd": {
        "text": {**STEPS, "height": 32, "width": 96},
        "pictures": {
            **STEPS,
            "image": ["inputs/other.png", "inputs/alpha.png"],
            "output_resolution": 72,
            "negative_prompt": "",
            "true_cfg_scale": 2.5,
            "seed": 3,
        },
    }
}
