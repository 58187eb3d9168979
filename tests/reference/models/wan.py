"""Wan2.1 and Wan2.2. make_fixtures.py makes wan-odd."""

import diffusers as d
import transformers as t
from parts import CLIP, FROM_IMAGE, PROMPT, t5, t5_tokenizer

FROM_CLIP = {"model": "wan-odd", "prompt": PROMPT, "video": "inputs/clip.webp", "height": 32, "width": 48}


def wan_transformer(**options):
    sizes = {"num_attention_heads": 3, "attention_head_dim": 14, "freq_dim": 18, "ffn_dim": 37, "num_layers": 2}
    return d.WanTransformer3DModel(**sizes, text_dim=38, **options)


def wan(pipeline, vae=None, **parts):
    return pipeline(
        tokenizer=t5_tokenizer(),
        text_encoder=t5(t.UMT5Config, t.UMT5EncoderModel),
        vae=d.AutoencoderKLWan(**{"base_dim": 3, "dim_mult": [1, 2, 2, 4], "num_res_blocks": 1, **(vae or {})}),
        scheduler=d.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
        **parts,
    )


def wan_i2v():
    sizes = {"hidden_size": 22, "intermediate_size": 17, "num_hidden_layers": 3, "num_attention_heads": 2}
    vision = t.CLIPVisionConfig(**sizes, image_size=21, patch_size=7, projection_dim=5, hidden_act="gelu")
    return wan(
        d.WanImageToVideoPipeline,
        transformer=wan_transformer(in_channels=36, image_dim=22, added_kv_proj_dim=42),
        image_encoder=t.CLIPVisionModelWithProjection(vision),
        image_processor=t.CLIPImageProcessor(size={"height": 21, "width": 21}, do_center_crop=False),
    )


def wan_ti2v():
    vae = {"decoder_base_dim": 4, "z_dim": 6, "is_residual": True, "in_channels": 12, "out_channels": 12}
    vae |= {"patch_size": 2, "scale_factor_spatial": 16, "dim_mult": [1, 2, 4, 4]}
    vae |= {"latents_mean": [0.1, -0.2, 0.3, 0, 0.5, -0.6], "latents_std": [0.5, 1, 1.5, 0.7, 0.9, 1.2]}
    return wan(d.WanPipeline, vae, transformer=wan_transformer(in_channels=6, out_channels=6), expand_timesteps=True)


MODELS = {
    "wan-i2v-odd": wan_i2v,
    "wan-a14b-odd": lambda: wan(
        d.WanPipeline, transformer=wan_transformer(), transformer_2=wan_transformer(), boundary_ratio=0.875
    ),
    "wan-ti2v-odd": wan_ti2v,
}
JOBS = {
    "wan-i2v-odd": {
        f"frames_{frames}": {**FROM_IMAGE, "height": 16, "width": 32, "num_frames": frames, "num_inference_steps": 2}
        for frames in (1, 5, 33, 81)
    },
    "wan-a14b-odd": {
        "text": {**CLIP, "height": 16, "num_frames": 5, "guidance_scale_2": 2.0},
        "distilled": {**CLIP, "height": 16, "guidance_scale": 1.0, "guidance_scale_2": 1.0}
        | {"timesteps": [1000, 937.5, 833.5, 625], "sampler": "euler"},
    },
    "wan-ti2v-odd": {
        "text": CLIP,
        "image": FROM_IMAGE,
        "distilled": {**CLIP, "guidance_scale": 1.0, "num_inference_steps": 3}
        | {"timesteps": [1000, 757, 522], "sampler": "lcm"},
    },
    "wan-odd-editing": {
        "unipc": {**FROM_CLIP, "num_inference_steps": 7, "strength": 0.65, "flow_shift": 0.5},
        "euler": {**FROM_CLIP, "num_inference_steps": 4, "strength": 0.5, "sampler": "euler", "flow_shift": 3.0},
    },
}
