"""Krea 2."""

import diffusers as d
import qwen_parts
import transformers as t
import vae_parts
from parts import PICTURE, PROMPT


def krea2(scheduler, vae, pipeline, **sizes):
    shared = {"attention_head_dim": 10, "axes_dims_rope": (2, 4, 4), "intermediate_size": 37, "timestep_embed_dim": 14}
    shared |= {"text_hidden_dim": 18, "text_intermediate_size": 11}
    shared["num_text_layers"] = len(pipeline["text_encoder_select_layers"])
    transformer = qwen_parts.randomised(d.Krea2Transformer2DModel(**shared | sizes))
    for name, parameter in transformer.named_parameters():
        if "norm" in name:
            parameter.sub_(1)  # They are stored minus 1.
    tower = {"depth": 1, "hidden_size": 8, "deepstack_visual_indexes": [], "patch_size": 2}
    return d.Krea2Pipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **scheduler),
        vae=vae_parts.qwen_image(dim_mult=[1, 1, 1, 1], **vae),
        text_encoder=qwen_parts.qwen3_vl(t.Qwen3VLModel, tower, hidden_size=18),
        tokenizer=qwen_parts.tokenizer(),
        transformer=transformer,
        **pipeline,
    )


def raw():
    return krea2(
        {"base_image_seq_len": 4, "max_image_seq_len": 40},
        {"z_dim": 5},
        {"text_encoder_select_layers": (0, 2, 1, 3)},
        in_channels=20,
        num_layers=2,
        num_attention_heads=6,
        num_key_value_heads=3,
        attention_head_dim=6,
        axes_dims_rope=(2, 2, 2),
        text_num_attention_heads=2,  # The heads have an odd width.
        text_num_key_value_heads=1,
    )


def turbo():
    return krea2(
        {"num_train_timesteps": 500},
        {"z_dim": 3},
        {"text_encoder_select_layers": (1, -2), "is_distilled": True, "patch_size": 1},
        in_channels=3,
        num_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        text_num_attention_heads=3,
        text_num_key_value_heads=3,
        num_layerwise_text_blocks=1,
        num_refiner_text_blocks=0,
        rope_theta=30.0,
        norm_eps=0.01,
    )


SMALL = {"prompt": PROMPT, "height": 16, "width": 32}
MODELS = {"krea2-odd": raw, "krea2-turbo-odd": turbo}
JOBS = {
    "krea2-odd": {
        "guided": {**PICTURE, "max_sequence_length": 64, "negative_prompt": "grass", "guidance_scale": 0.7},
        "cut": {**PICTURE, "height": 20, "width": 33, "guidance_scale": 0.0},
    },
    "krea2-turbo-odd": {
        "unguided": {**PICTURE, "height": 24, "width": 40, "guidance_scale": 0.0},
        "defaults": SMALL,
        "empty": {**SMALL, "prompt": "", "num_inference_steps": 2, "guidance_scale": 0.0},
    },
}
