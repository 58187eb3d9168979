from collections.abc import Sequence
from typing import Any

from torch import Tensor

from upslope.standalone._families.common import Bound, Call, grids_in, numbered, predict_packed, without_padding

NAME = "Qwen-Image-2.1"
PROCESSORS = {"QwenImage21AttnProcessor", "QwenImage21FlexAttnProcessor"}
LATENTS_IN_A_SLOT = 4


def bind(
    model: Any,
    text: Tensor,
    text_mask: Tensor | None = None,
    references: Sequence[Tensor] = (),
    picture_slots: Tensor | None = None,
) -> Bound:
    """`picture_slots` marks the text's tokens that the references take the place of."""
    kept = without_padding(text, text_mask)
    slots = [] if picture_slots is None else picture_slots[0].nonzero().flatten().tolist()
    misfit = "the picture slots (img_mask) must be one run for each reference, with text before and after it"
    tensors, start = numbered("picture", references), 0
    for i, picture in enumerate(references):
        count = picture.shape[-2] * picture.shape[-1] // LATENTS_IN_A_SLOT
        own, slots = slots[:count], slots[count:]
        if not own or own[0] == start or own != list(range(own[0], own[0] + count)):
            raise ValueError(misfit)
        tensors[f"text_{i}"], start = kept[:, start : own[0]], own[0] + count
    if slots or start >= kept.shape[1]:
        raise ValueError(misfit)
    tensors[f"text_{len(references)}"] = kept[:, start:]
    return tensors, {"text_padding": text.shape[1] - kept.shape[1]}


def forward(
    call: Call,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    img_shapes: Any,
    img_mask: Tensor,
    encoder_hidden_states_mask: Tensor | None = None,
    kv_cache: Any = None,
    kv_cache_mode: str | None = None,
) -> Tensor:
    """diffusers' `kv_cache` stays empty, since a binding keeps the prefix's keys and values itself."""
    slots = img_mask[:1, : encoder_hidden_states.shape[1]]
    text = {"text": encoder_hidden_states, "text_mask": encoder_hidden_states_mask, "picture_slots": slots}
    return predict_packed(call, hidden_states, grids_in(img_shapes), timestep, is_last=True, **text)
