"""diffusers' pipelines at the real checkpoints' sizes, with random weights, made on the card."""

import functools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers as d
import torch
import transformers as t
from common import WAN_1_3B

sys.path.append(str(Path(__file__).parents[1] / "tests/reference"))
import qwen_parts

TOKENIZERS = Path(__file__).parents[1] / "tests/data/sd3-odd"


def tokenizer(name: str) -> Any:
    return t.AutoTokenizer.from_pretrained(TOKENIZERS / name)


def t5(layers: int = 24) -> Any:
    sizes = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
    return t.T5EncoderModel(t.T5Config(**sizes, num_layers=layers))


def umt5(layers: int) -> Any:
    sizes = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "vocab_size": 256384 if layers == 24 else 128}
    return t.UMT5EncoderModel(t.UMT5Config(**sizes, num_layers=layers))


def clip(model: Any, width: int, layers: int, activation: str) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "projection_dim": width}
    heads = {"num_hidden_layers": layers, "num_attention_heads": width // 64}
    return model(t.CLIPTextConfig(**sizes, **heads, hidden_act=activation, bos_token_id=0, eos_token_id=2))


def image_vae() -> Any:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    sizes = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "latent_channels": 16}
    plain = {"use_quant_conv": False, "use_post_quant_conv": False}
    return d.AutoencoderKL(**blocks, **sizes, **plain, scaling_factor=0.3611, shift_factor=0.1159)


def flux(dev: bool, pipeline: Any = d.FluxPipeline, **channels: int) -> Any:
    return pipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(shift=3.0 if dev else 1.0, use_dynamic_shifting=dev),
        vae=image_vae(),
        text_encoder=clip(t.CLIPTextModel, 768, 12, "quick_gelu"),
        tokenizer=tokenizer("tokenizer"),
        text_encoder_2=t5(),
        tokenizer_2=tokenizer("tokenizer_3"),
        transformer=d.FluxTransformer2DModel(guidance_embeds=dev, **channels),
    )


def sd3(with_t5: bool, **more: object) -> Any:
    sizes = {"num_layers": 24, "num_attention_heads": 24, "caption_projection_dim": 1536, "pos_embed_max_size": 192}
    return d.StableDiffusion3Pipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=image_vae(),
        text_encoder=clip(t.CLIPTextModelWithProjection, 768, 12, "quick_gelu"),
        tokenizer=tokenizer("tokenizer"),
        text_encoder_2=clip(t.CLIPTextModelWithProjection, 1280, 32, "gelu"),
        tokenizer_2=tokenizer("tokenizer_2"),
        text_encoder_3=t5(2) if with_t5 else None,
        tokenizer_3=tokenizer("tokenizer_3") if with_t5 else None,
        transformer=d.SD3Transformer2DModel(**sizes, **more),
    )


def wan(pipeline: Any, text_layers: int, vae: dict[str, Any], **parts: object) -> Any:
    return pipeline(
        tokenizer=tokenizer("tokenizer_3"),
        text_encoder=umt5(text_layers),
        vae=d.AutoencoderKLWan(**vae),
        scheduler=d.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0),
        **parts,
    )


def wan_i2v(**more: int) -> Any:
    sizes = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16}
    return wan(
        d.WanImageToVideoPipeline,
        2,
        {},
        transformer=d.WanTransformer3DModel(in_channels=36, image_dim=1280, added_kv_proj_dim=5120, **more),
        image_encoder=t.CLIPVisionModelWithProjection(t.CLIPVisionConfig(**sizes, patch_size=14, hidden_act="gelu")),
        image_processor=t.CLIPImageProcessor(size={"height": 224, "width": 224}, do_center_crop=False),
    )


def wan_a14b() -> Any:
    """The two transformers have the same weights, since two sets would not fit the card in fp32."""
    both = d.WanTransformer3DModel()
    return wan(d.WanPipeline, 2, {}, transformer=both, transformer_2=both, boundary_ratio=0.875)


def wan_ti2v() -> Any:
    vae = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
    vae |= {"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    sizes = {"num_attention_heads": 24, "num_layers": 30, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48}
    return wan(
        d.WanImageToVideoPipeline,
        2,
        {**vae, "latents_mean": [0.1] * 48, "latents_std": [0.8] * 48},
        transformer=d.WanTransformer3DModel(**sizes),
        expand_timesteps=True,
    )


def wan_vace() -> Any:
    transformer = d.WanVACETransformer3DModel(**WAN_1_3B, vace_layers=list(range(0, 30, 2)))
    return wan(d.WanVACEPipeline, 2, {}, transformer=transformer)


def qwen3_sizes(width: int, **rope: object) -> dict[str, Any]:
    """Gives the sizes of Qwen3-4B or Qwen3-8B."""
    sizes = {"hidden_size": width, "intermediate_size": {2560: 9728, 4096: 12288}[width], "num_hidden_layers": 36}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    return {**sizes, **heads, "vocab_size": 151936, "rope_parameters": {"rope_type": "default", **rope}}


def qwen3(width: int) -> Any:
    return t.Qwen3ForCausalLM(t.Qwen3Config(**qwen3_sizes(width, rope_theta=1e6), tie_word_embeddings=True))


def vision_language(model: Any, text: dict[str, Any], vision: dict[str, Any]) -> Any:
    ids = qwen_parts.tokenizer().get_vocab()
    marks = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    tokens = {f"{role}_token_id": ids[f"<|{name}|>"] for role, name in marks.items()}
    vision = {**vision, "out_hidden_size": text["hidden_size"]}
    config = model.config_class(text_config=text, vision_config=vision, tie_word_embeddings=True, **tokens)
    return model(config).to(torch.bfloat16)


def qwen3_vl(model: Any, width: int) -> Any:
    text = qwen3_sizes(width, rope_theta=5e6, mrope_section=[24, 20, 20], mrope_interleaved=True)
    small = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "deepstack_visual_indexes": [5, 11, 17]}
    return vision_language(model, text, small if width == 2560 else {})


def qwen_scheduler() -> Any:
    shifts = {"max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}
    return d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **shifts)


def z_image() -> Any:
    return d.ZImagePipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=image_vae(),
        text_encoder=qwen3(2560),
        tokenizer=qwen_parts.tokenizer(),
        transformer=d.ZImageTransformer2DModel(axes_lens=[1536, 512, 512]),
    )


def klein(text_width: int, heads: int, layers: int, single_layers: int) -> Any:
    sizes = {"num_attention_heads": heads, "num_layers": layers, "num_single_layers": single_layers}
    return d.Flux2KleinPipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=d.AutoencoderKLFlux2(),
        text_encoder=qwen3(text_width).to(torch.bfloat16),
        tokenizer=qwen_parts.tokenizer(),
        transformer=d.Flux2Transformer2DModel(**sizes, joint_attention_dim=3 * text_width, guidance_embeds=False),
        is_distilled=True,
    )


def qwen_image() -> Any:
    """Edit-2509 has all the parts of Qwen-Image and of Edit-2511."""
    text = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    encoder = vision_language(
        t.Qwen2_5_VLForConditionalGeneration,
        {**text, "num_key_value_heads": 4, "rope_parameters": rope},
        {"hidden_size": 1280, "tokens_per_second": 2},
    )
    torch.set_default_dtype(torch.bfloat16)  # In fp32 the transformer would not fit the card.
    transformer = d.QwenImageTransformer2DModel()
    torch.set_default_dtype(torch.float32)
    return d.QwenImageEditPlusPipeline(
        scheduler=qwen_scheduler(),
        vae=d.AutoencoderKLQwenImage(),
        text_encoder=encoder,
        tokenizer=qwen_parts.tokenizer(),
        processor=qwen_parts.processor(encoder, 56**2, 3584**2),
        transformer=transformer,
    )


def qwen_image21() -> Any:
    encoder = qwen3_vl(t.Qwen3VLForConditionalGeneration, 4096)
    return d.QwenImage21Pipeline(
        scheduler=qwen_scheduler(),
        vae=d.AutoencoderKLQwenImage21(),
        text_encoder=encoder,
        processor=qwen_parts.processor(encoder, 256**2, 4096**2),
        transformer=d.QwenImage21Transformer2DModel(),
    )


def krea2() -> Any:
    return d.Krea2Pipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_image_seq_len=6400),
        vae=d.AutoencoderKLQwenImage(),
        text_encoder=qwen3_vl(t.Qwen3VLModel, 2560),
        tokenizer=qwen_parts.tokenizer(),
        transformer=d.Krea2Transformer2DModel(),
    )


MODELS: dict[str, Callable[[], Any]] = {
    "flux-dev": functools.partial(flux, dev=True),
    "flux-schnell": functools.partial(flux, dev=False),
    "flux-kontext": functools.partial(flux, True, d.FluxKontextPipeline),
    "flux-fill": functools.partial(flux, True, d.FluxFillPipeline, in_channels=384, out_channels=64),
    "klein-4b": functools.partial(klein, 2560, 24, 5, 20),
    "klein-9b": functools.partial(klein, 4096, 32, 8, 24),
    "krea-2": krea2,
    "qwen-image": qwen_image,
    "qwen-image-2.1": qwen_image21,
    "z-image": z_image,
    "sd3-medium": functools.partial(sd3, with_t5=True),
    "sd3.5-medium": functools.partial(sd3, with_t5=False, qk_norm="rms_norm", dual_attention_layers=tuple(range(13))),
    "wan-1.3b": lambda: wan(d.WanPipeline, 24, {}, transformer=d.WanTransformer3DModel(**WAN_1_3B)),
    "wan-14b": lambda: wan(d.WanPipeline, 2, {}, transformer=d.WanTransformer3DModel()),
    "wan-i2v-14b": wan_i2v,
    "wan-flf2v-14b": functools.partial(wan_i2v, pos_embed_seq_len=514),
    "wan-vace-1.3b": wan_vace,
    "wan-a14b": wan_a14b,
    "wan-ti2v-5b": wan_ti2v,
}


def networks(pipeline: Any) -> dict[str, Any]:
    return {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}


def linear_in_the_inputs_type(layer: Any, x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(
        x, layer.weight.to(x.dtype), None if layer.bias is None else layer.bias.to(x.dtype)
    )


def convert(pipeline: Any, dtype: torch.dtype) -> None:
    """Casts as from_pretrained does, which leaves buffers and diffusers' `_keep_in_fp32_modules` in fp32.

    In the largest models, the blocks' matrices stay in bf16 and are widened at each use. They have no more bits.
    """
    parts = networks(pipeline).values()
    is_large = sum(weight.numel() for part in parts for weight in part.parameters()) > 15e9
    for part in parts:
        kept = (getattr(part, "_keep_in_fp32_modules", None) or []) if isinstance(part, d.ModelMixin) else []
        for name, layer in part.named_modules():
            is_widened = is_large and isinstance(layer, torch.nn.Linear) and re.search(r"(blocks|layers)\.\d", name)
            if is_widened and dtype == torch.float32:
                layer.forward = functools.partial(linear_in_the_inputs_type, layer)
                continue
            for leaf, parameter in layer.named_parameters(recurse=False):
                is_kept = any(step in kept for step in [*name.split("."), leaf])
                parameter.data = parameter.data.to(dtype).to(torch.float32 if is_kept else dtype)


def make(name: str, folder: Path | None = None) -> Any:
    """Builds a pipeline in bf16, and saves it to `folder` if one is given."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        pipeline = MODELS[name]()
    # Rebuild the scheduler, so that its tables are on the host.
    pipeline.scheduler = pipeline.scheduler.from_config(pipeline.scheduler.config)
    for part in networks(pipeline).values():
        part.to("cuda").eval()
        for parameter in part.parameters():
            if not parameter.any():  # A learned token or table that starts as zeros would hide a fault.
                parameter.data.normal_(0, 0.02)
    convert(pipeline, torch.bfloat16)
    torch.cuda.empty_cache()
    pipeline.set_progress_bar_config(disable=True)
    if folder is None:
        return pipeline
    if twin := pipeline.components.get("transformer_2"):
        twin.save_pretrained = lambda path, save=twin.save_pretrained, **options: (
            Path(path).symlink_to("transformer") if Path(path).name == "transformer_2" else save(path, **options)
        )
    pipeline.save_pretrained(folder)
    return pipeline
