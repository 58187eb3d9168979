"""Wan2.1 and Wan2.2. make_fixtures.py makes wan-odd."""

import diffusers as d
import torch
import transformers as t
from parts import CLIP, FROM_IMAGE, PROMPT, t5, t5_tokenizer

FROM_CLIP = {"model": "wan-odd", "prompt": PROMPT, "video": "inputs/clip.webp", "height": 32, "width": 48}
BOTH_ENDS = {**FROM_IMAGE, "last_image": "inputs/other.png", "height": 16, "width": 32, "num_inference_steps": 2}
# diffusers lines a control clip up with the result only if it has the result's size, as these do.
CONTROL = {**CLIP, "height": 16, "width": 48, "guidance_scale_2": 2.0}
CONTROLLED = {**CONTROL, "video": "inputs/control.webp"}
NARROW = {"num_attention_heads": 3, "attention_head_dim": 6, "freq_dim": 8, "ffn_dim": 13, "text_dim": 38}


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


def narrow_wan(pipeline, **parts):
    """These models have the same text encoder and VAE, which git then stores once."""
    torch.manual_seed(1)
    made = wan(pipeline, {"latents_mean": [0.1] * 16}, **parts)
    # With PyTorch's initial weights, the biases would drown the pictures and the prompt.
    for name, parameter in made.vae.encoder.named_parameters():
        if name.endswith("bias"):
            parameter.zero_()
    made.vae.quant_conv.weight.mul_(10)
    for transformer in filter(None, (made.transformer, made.transformer_2)):
        transformer.condition_embedder.text_embedder.linear_1.weight.mul_(20)
    return made


def clip_vision():
    sizes = {"hidden_size": 22, "intermediate_size": 17, "num_hidden_layers": 3, "num_attention_heads": 2}
    vision = t.CLIPVisionConfig(**sizes, image_size=21, patch_size=7, projection_dim=5, hidden_act="gelu")
    return {
        "image_encoder": t.CLIPVisionModelWithProjection(vision),
        "image_processor": t.CLIPImageProcessor(size={"height": 21, "width": 21}, do_center_crop=False),
    }


def wan_i2v():
    transformer = wan_transformer(in_channels=36, image_dim=22, added_kv_proj_dim=42)
    return wan(d.WanImageToVideoPipeline, transformer=transformer, **clip_vision())


def wan_flf2v():
    image = {"image_dim": 22, "added_kv_proj_dim": 18, "pos_embed_seq_len": 20}
    transformer = d.WanTransformer3DModel(**NARROW, **image, in_channels=36, num_layers=2)
    torch.nn.init.normal_(transformer.condition_embedder.image_embedder.pos_embed)
    return narrow_wan(d.WanImageToVideoPipeline, transformer=transformer, **clip_vision())


def wan_i2v_a14b():
    high, low = (d.WanTransformer3DModel(**NARROW, in_channels=36, num_layers=1) for _ in range(2))
    return narrow_wan(d.WanImageToVideoPipeline, transformer=high, transformer_2=low, boundary_ratio=0.9)


def wan_vace():
    high = d.WanVACETransformer3DModel(**NARROW, num_layers=3, vace_layers=[0, 2])
    low = d.WanVACETransformer3DModel(**NARROW, num_layers=2, vace_layers=[0, 1])
    return narrow_wan(d.WanVACEPipeline, transformer=high, transformer_2=low, boundary_ratio=0.875)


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
    "wan-flf2v-odd": wan_flf2v,
    "wan-i2v-a14b-odd": wan_i2v_a14b,
    "wan-vace-odd": wan_vace,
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
    "wan-flf2v-odd": {"both_ends": BOTH_ENDS},
    "wan-i2v-a14b-odd": {"both_ends": {**BOTH_ENDS, "num_frames": 5, "guidance_scale_2": 2.0}},
    "wan-vace-odd": {
        "text": {**CONTROL, "num_frames": 5},
        "short_clip": {**CONTROLLED, "num_frames": 13, "conditioning_scale": 0.6},
        "one_mask": {**CONTROLLED, "mask": "inputs/control-mask.png"},
        "everything": {**CONTROLLED, "mask": "inputs/control-mask.webp", "conditioning_scale": [1.5, 0.5]}
        | {"reference_image": ["photo.png", "inputs/other.png"]},
    },
    "wan-odd-editing": {
        "unipc": {**FROM_CLIP, "num_inference_steps": 7, "strength": 0.65, "flow_shift": 0.5},
        "euler": {**FROM_CLIP, "num_inference_steps": 4, "strength": 0.5, "sampler": "euler", "flow_shift": 3.0},
    },
}
