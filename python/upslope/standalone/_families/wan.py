from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from upslope.standalone._families.common import Bound, Call

NAME = "Wan"
PROCESSORS = {"WanAttnProcessor"}
TEXT_TOKENS_BESIDE_AN_IMAGE = 512


def bind(
    model: Any,
    text: Tensor,
    image_embeds: Tensor | None = None,
    first_frame: Tensor | None = None,
    control: Tensor | None = None,
    control_scale: Sequence[float] = (),
) -> Bound:
    # The C++ model attends to the zero padding as well, but computes only one row of it.
    length = max(text[0].any(1).nonzero().flatten().tolist(), default=0) + 1
    tensors = {"text_embedding": text[:, :length]}
    settings: dict[str, Any] = {"max_sequence_length": text.shape[1]}
    vace_blocks = len(model.config.get("vace_layers") or ())
    for name, key, given, is_taken in (
        ("image_embeds", "clip_feature", image_embeds, bool(model.config.get("image_dim"))),
        ("control", "control_latent", control, vace_blocks > 0),
    ):
        if is_taken != (given is not None):
            raise ValueError(f"this Wan transformer {'needs' if is_taken else 'takes no'} {name}")
        if given is not None:
            tensors[key] = given
    if control_scale:
        if vace_blocks == 0 or len(control_scale) not in (1, vace_blocks):
            raise ValueError(f"control_scale has {len(control_scale)} numbers for {vace_blocks} VACE blocks")
        settings["conditioning_scale"] = list(control_scale)
    if first_frame is not None:
        if model.in_channels != model.out_channels:
            raise ValueError("a Wan transformer that takes an image as more channels takes no clean first_frame")
        tensors["first_frame_latent"] = first_frame
        settings["clean_frames"] = 1
    return tensors, settings


def has_clean_first_frame(frames: int, tokens: int, timestep: Tensor) -> bool:
    """TI2V has a timestep for each token, which is 0 in a first frame that is given."""
    timestep = timestep.cpu()
    is_usual = timestep == timestep[:, -1:]
    if timestep.shape[1] == frames * tokens:
        if is_usual.all():
            return False
        if is_usual[:, tokens:].all() and not timestep[:, :tokens].any():
            return True
    raise ValueError(
        "timestep differs among the tokens. Upslope takes one for all, with or without 0 in the first frame"
    )


def forward(
    call: Call,
    hidden_states: Tensor,
    timestep: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_image: Tensor | None = None,
    control_hidden_states: Tensor | None = None,
    control_hidden_states_scale: Tensor | None = None,
) -> Tensor:
    batch, _, frames, height, width = hidden_states.shape
    more: dict[str, Any] = {"text": encoder_hidden_states, "control": control_hidden_states}
    if timestep.ndim == 2:
        if call.once("timestep", timestep, partial(has_clean_first_frame, frames, height * width // call.patch**2)):
            more["first_frame"] = call.once("first_frame", hidden_states, lambda x: x[:, :, :1])
        timestep = timestep[:, -1]
    if encoder_hidden_states_image is not None:
        if encoder_hidden_states.shape[1] != TEXT_TOKENS_BESIDE_AN_IMAGE:
            raise ValueError(
                f"max_sequence_length is {encoder_hidden_states.shape[1]}, but diffusers tells an image's tokens from "
                f"the text's only at {TEXT_TOKENS_BESIDE_AN_IMAGE}. Leave it out"
            )
        # FLF2V's two pictures come as two rows.
        more["image_embeds"] = encoder_hidden_states_image.reshape(batch, -1, encoder_hidden_states_image.shape[2])
    if control_hidden_states_scale is not None:
        more["control_scale"] = call.once("control_scale", control_hidden_states_scale, Tensor.tolist)
    return call.predict(hidden_states, timestep, float, **more)
