"""Z-Image."""

import diffusers as d
import qwen_parts
import transformers as t
from parts import PROMPT, image_vae


def z_image():
    transformer = d.ZImageTransformer2DModel(
        dim=30,
        n_heads=3,
        n_kv_heads=3,
        n_layers=2,
        n_refiner_layers=2,
        cap_feat_dim=24,
        norm_eps=0.02,
        rope_theta=40.0,
        t_scale=700.0,
        axes_dims=[4, 2, 4],
    )
    qwen_parts.randomised(transformer)
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        token.normal_()
    # No config shrinks the timestep's MLP, so its rows and columns repeat, which lets git compress them.
    first, _, second = transformer.t_embedder.mlp
    first.weight.copy_(first.weight[:8].repeat(128, 1))
    second.weight.copy_(second.weight[:, :64].repeat(1, 16) / 4)
    return d.ZImagePipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=image_vae(),
        text_encoder=qwen_parts.qwen3(t.Qwen3Model),
        tokenizer=qwen_parts.tokenizer(),
        transformer=transformer,
    )


# With the template, this prompt is padded to 64 tokens, and the negative prompt to 32.
LONG = f"{PROMPT} Slowly."
GUIDED = {"prompt": LONG, "negative_prompt": "grass", "num_inference_steps": 4, "guidance_scale": 1.0}
UNGUIDED = {"prompt": LONG, "num_inference_steps": 3, "guidance_scale": 0.0}
SMALL = {**GUIDED, "height": 48, "width": 80}

MODELS = {"z-image-odd": z_image}
JOBS = {
    "z-image-odd": {
        "guided": SMALL,
        "unpadded": {**UNGUIDED, "height": 64, "width": 128, "max_sequence_length": 32},
    },
    "z-image-odd-more": {
        name: {**flags, "model": "z-image-odd"}
        for name, flags in {
            "picture": {"prompt": PROMPT, "image": "inputs/other.png", "strength": 0.5, "num_inference_steps": 5},
            "inpainting": {**GUIDED, "image": "photo.png", "mask": "inputs/mask.png"},
            "normalised": {**SMALL, "guidance_scale": 6.0, "cfg_normalization": True},
            "truncated": {**SMALL, "guidance_scale": 3.0, "cfg_truncation": 0.2},
        }.items()
    },
}
