"""FLUX.2 klein."""

import diffusers as d
import qwen_parts
import vae_parts
from parts import PICTURE, PROMPT


def klein(is_distilled):
    """The distilled model's last text state has the final norm, and its shift is fixed."""
    encoder = {"hidden_size": 10, "intermediate_size": 6, "num_attention_heads": 2, "num_key_value_heads": 1}
    transformer = d.Flux2Transformer2DModel(
        in_channels=20,
        num_layers=1 if is_distilled else 2,
        num_single_layers=1 if is_distilled else 2,
        attention_head_dim=10,
        num_attention_heads=1 if is_distilled else 3,
        joint_attention_dim=30,
        timestep_guidance_channels=13 if is_distilled else 18,
        mlp_ratio=3.0 if is_distilled else 0.9,
        axes_dims_rope=(2, 4, 2, 2) if is_distilled else (2, 2, 2, 4),
        rope_theta=2000 if is_distilled else 30,
        eps=1e-6 if is_distilled else 0.05,
        guidance_embeds=is_distilled,
    )
    vae = vae_parts.flux2()
    # The pictures would hardly matter with weaker gates, or with latents that follow them less.
    for name, weight in qwen_parts.randomised(transformer).named_parameters():
        weight.mul_(2 if "modulation" in name else 1)
    vae.quant_conv.weight.mul_(8)
    return d.Flux2KleinPipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=not is_distilled),
        vae=vae,
        text_encoder=qwen_parts.qwen3(**encoder, head_dim=4, num_hidden_layers=27 if is_distilled else 28),
        tokenizer=qwen_parts.tokenizer(),
        transformer=transformer,
        is_distilled=is_distilled,
    )


PADDED = {**PICTURE, "max_sequence_length": 57}
UNSIZED = {"prompt": PROMPT, "num_inference_steps": 3, "max_sequence_length": 57, "model": "klein-odd"}

MODELS = {
    "klein-odd": lambda: klein(is_distilled=False),
    "klein-distilled-odd": lambda: klein(is_distilled=True),
}
JOBS = {
    "klein-odd": {"padded": PADDED},
    "klein-distilled-odd": {"cut": {**PICTURE, "guidance_scale": 3.0}, "empty": {**PADDED, "prompt": "", "seed": 3}},
    "klein-odd-editing": {
        "references": {**UNSIZED, "image": ["inputs/other.png", "inputs/landscape.png"], "width": 32},
        "inpainting": {**UNSIZED, "image": "photo.png", "mask": "inputs/mask.png", "num_inference_steps": 6},
    },
}
