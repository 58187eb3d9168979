"""Turns ComfyUI's call of each family's network into Upslope's pass. Nothing here needs ComfyUI."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from upslope.standalone import Transformer

Conditioning = dict[str, Any]

# ComfyUI's networks read these arguments and transformer options inside their blocks.
REFUSED = {
    "control": "a ControlNet",
    "attention_mask": "an attention mask",
    "patches": "a patch on the blocks",
    "patches_replace": "a patch that replaces or skips blocks",
    "optimized_attention_override": "another attention function",
    "rope_options": "scaled RoPE",
}


def refusal(what: str) -> ValueError:
    return ValueError(f"Upslope cannot apply {what}. Remove that node, or use ComfyUI's own Load Diffusion Model")


def padded(x: Tensor, patch: int) -> Tensor:
    """Fills the last patches with the picture's first rows and columns, which is what ComfyUI's networks see."""
    margins = (0, -x.shape[-1] % patch, 0, -x.shape[-2] % patch) + (0, 0) * (x.ndim - 4)
    return functional.pad(x, margins, mode="circular") if any(margins) else x


def references_for(model: Transformer, latents: Sequence[Tensor], method: str, *taken: str) -> list[Tensor]:
    if latents and method not in taken:
        raise refusal(f"the reference latents method {method}, since this model's is {taken[0]}")
    return [padded(x, model.patch) for x in latents]


def wan(
    model: Transformer,
    context: Tensor,
    clip_fea: Tensor | None = None,
    vace_context: Tensor | None = None,
    vace_strength: Sequence[float] = (),
) -> Conditioning:
    conditioning: Conditioning = {"text": context}
    if model.config.get("image_dim"):  # No other Wan has layers for CLIP's picture, in ComfyUI either.
        if clip_fea is None:
            raise ValueError("this Wan model needs its picture's clip_vision_output. Connect a CLIP Vision Encode")
        conditioning["image_embeds"] = clip_fea
    if vace_context is not None:
        if vace_context.shape[1] != 1:
            raise refusal("more than one WanVaceToVideo")
        conditioning |= {"control": padded(vace_context[:, 0], model.patch), "control_scale": vace_strength}
    return conditioning


def flux(
    model: Transformer,
    context: Tensor,
    y: Tensor | None = None,
    guidance: Tensor | None = None,
    ref_latents: Sequence[Tensor] = (),
    ref_latents_method: str = "index",
) -> Conditioning:
    width = model.config["pooled_projection_dim"]
    return {
        "text": context,
        "pooled": context.new_zeros(1, width) if y is None else y[:, :width],
        "guidance": guidance if model.config.get("guidance_embeds") else None,  # ComfyUI gives schnell one too.
        # Kontext has one reference, which both methods put in the same place.
        "references": references_for(model, ref_latents, ref_latents_method, "index", "offset"),
    }


def klein(
    model: Transformer,
    context: Tensor,
    y: Tensor | None = None,
    guidance: Tensor | None = None,
    ref_latents: Sequence[Tensor] = (),
    ref_latents_method: str = "index",
) -> Conditioning:
    """ComfyUI gives `y` and `guidance` to every FLUX, though klein has no layers for them."""
    unpacked = [functional.pixel_shuffle(x, model.patch) for x in ref_latents]
    return {"text": context, "references": references_for(model, unpacked, ref_latents_method, "index")}


def sd3(model: Transformer, context: Tensor, y: Tensor) -> Conditioning:
    return {"text": context, "pooled": y}


def z_image(model: Transformer, context: Tensor, num_tokens: int = 0) -> Conditioning:
    """Without an attention mask, `num_tokens` is the context's length."""
    return {"text": context}


def qwen_image(
    model: Transformer,
    context: Tensor,
    attention_mask: Tensor | None = None,
    ref_latents: Sequence[Tensor] = (),
    ref_latents_method: str | None = None,
) -> Conditioning:
    if attention_mask is not None and attention_mask.ndim != 2:
        raise refusal("an attention mask other than the text's padding")
    own = "index_timestep_zero" if model.config.get("zero_cond_t") else "index"
    alike = ["offset"] if own == "index" and len(ref_latents) == 1 else []
    references = references_for(model, ref_latents, ref_latents_method or own, own, *alike)
    return {"text": context, "text_mask": attention_mask, "references": references}


def qwen_image21(
    model: Transformer, context: Tensor, ref_latents: Sequence[Tensor] = (), image_slots: Sequence[int] = ()
) -> Conditioning:
    """ComfyUI cuts each picture's tokens out of the text, and says where they were. Upslope wants them marked."""
    if len(image_slots) != len(ref_latents):
        raise refusal("a reference latent whose picture the text encoder did not see")
    texts = context.tensor_split(list(image_slots), 1)
    parts, slots = [texts[0]], [False] * texts[0].shape[1]
    for picture, text in zip(ref_latents, texts[1:], strict=True):
        count = picture.shape[-2] * picture.shape[-1] // 4
        parts += [context.new_zeros(len(context), count, context.shape[2]), text]
        slots += [True] * count + [False] * text.shape[1]
    return {"text": torch.cat(parts, 1), "references": ref_latents, "picture_slots": torch.tensor([slots])}


def krea2(model: Transformer, context: Tensor) -> Conditioning:
    return {"text": context}


def flux_sizes(config: Mapping[str, Any]) -> dict[str, int]:
    heads = config["num_attention_heads"]
    width = heads * config["attention_head_dim"]
    return {"num_heads": heads, "hidden_size": width, "context_in_dim": config["joint_attention_dim"]}


def same_keys(*keys: str) -> Callable[[Mapping[str, Any]], dict[str, int]]:
    return lambda config: {key: config[key] for key in keys}


@dataclass(frozen=True)
class Family:
    supported_model: str  # This is its class in comfy.supported_models.
    conditioning: Callable[..., Conditioning]  # This names each argument that it honours.
    noise_time: int = 1  # This is ComfyUI's timestep at pure noise.
    packs_patches: bool = False  # ComfyUI's latents have each patch in their channels.
    # ComfyUI's detection assumes the published model's sizes for these keys of its config.
    sizes: Callable[[Mapping[str, Any]], dict[str, int]] = same_keys()


FAMILIES = {
    "Wan": Family("WAN21_T2V", wan, noise_time=1000, sizes=same_keys("text_dim")),
    "FLUX.1": Family("Flux", flux, sizes=flux_sizes),
    "FLUX.2 klein": Family("Flux2", klein, packs_patches=True, sizes=flux_sizes),
    "SD3": Family("SD3", sd3, noise_time=1000),
    "Z-Image": Family("ZImage", z_image),
    "Qwen-Image": Family("QwenImage", qwen_image, sizes=same_keys("num_attention_heads", "joint_attention_dim")),
    "Qwen-Image-2.1": Family("QwenImage21", qwen_image21),
    "Krea 2": Family("Krea2", krea2),
}


def is_given(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(is_given, value.values()))
    return len(value) > 0 if isinstance(value, list | tuple) else value is not None


def conditioning_for(model: Transformer, arguments: Mapping[str, Any]) -> Conditioning:
    convert = FAMILIES[model.family].conditioning
    given = {name: value for name, value in arguments.items() if is_given(value)}
    for name in sorted(given.keys() - inspect.signature(convert).parameters.keys()):
        raise refusal(f"{REFUSED.get(name, 'this conditioning')} ({name}) to {model.family}")
    return convert(model, **given)


def first_frame_of(x: Tensor, times: Tensor) -> Tensor | None:
    """Wan2.2 TI2V with a noise mask has a timestep for each frame, which is 0 where the frame is given."""
    is_usual = times == times[:, -1:]
    if is_usual.all():
        return None
    if not is_usual[:, 1:].all() or times[:, 0].any():
        raise refusal("a noise mask that keeps anything of a TI2V clip but its whole first frame")
    return x[:, :, :1]


def rows_of(value: Any, rows: slice) -> Any:
    if isinstance(value, Tensor):
        return value[rows] if len(value) > 1 else value
    return [rows_of(item, rows) for item in value] if isinstance(value, list | tuple) else value


def predict(
    model: Transformer,
    x: Tensor,
    timestep: Tensor,
    transformer_options: Mapping[str, Any] | None = None,
    **arguments: Any,
) -> Tensor:
    """Returns what ComfyUI's own network does: the velocity, in the layout of `x`."""
    family, options = FAMILIES[model.family], transformer_options or {}
    for name in sorted(options.keys() & REFUSED.keys()):
        if is_given(options[name]):
            listed = f": {', '.join(map(str, options[name]))}" if isinstance(options[name], dict) else ""
            raise refusal(f"{REFUSED[name]} ({name}{listed})")
    arguments.pop("denoise_mask", None)  # ComfyUI has already made each frame's timestep from it.
    conditioning = conditioning_for(model, arguments)
    latents = functional.pixel_shuffle(x, model.patch) if family.packs_patches else padded(x, model.patch)
    times = timestep.cpu().double().reshape(len(x), -1) * (1000 / family.noise_time)
    conditioning["first_frame"] = first_frame_of(latents, times)
    # A context window moves over the clip, so a step cache would hold the residuals of other frames.
    has_steps = "sample_sigmas" in options and "context_window" not in options
    schedule = [1000 * sigma for sigma in options["sample_sigmas"].tolist()[:-1]] if has_steps else []

    # ComfyUI batches as many conditionings as fit, which can change at any step. Each is therefore a call of its own,
    # and keeps its binding and its step cache. A binding is reused only while the conditioning's values stay the same.
    keys = options.get("uuids")
    if not keys or len(x) % len(keys) != 0:
        keys = [None]
    count = len(x) // len(keys)
    parts = []
    for i, key in enumerate(keys):
        rows = slice(i * count, (i + 1) * count)
        own = {name: rows_of(value, rows) for name, value in conditioning.items()}
        parts.append(model(latents[rows], times[rows, -1].tolist(), schedule=schedule, key=key, **own))
    velocity = torch.cat(parts)
    if family.packs_patches:
        return functional.pixel_unshuffle(velocity, model.patch)
    return velocity[..., : x.shape[-2], : x.shape[-1]]
