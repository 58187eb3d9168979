from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from upslope.standalone._families.common import (
    Bound,
    Call,
    first_row,
    grids_of,
    predict_packed,
    require_ids,
    with_frames,
)

NAME = "FLUX.1"
PROCESSORS = {"FluxAttnProcessor"}


def bind(
    model: Any, text: Tensor, pooled: Tensor, guidance: Tensor | float | None = None, references: Sequence[Tensor] = ()
) -> Bound:
    is_taken = bool(model.config.get("guidance_embeds"))
    if is_taken != (guidance is not None):
        raise ValueError(f"this FLUX.1 transformer {'needs' if is_taken else 'takes no'} guidance")
    if len(references) > 1:
        raise ValueError(f"there are {len(references)} references, but FLUX.1 Kontext takes one")
    tensors = {"text_embedding": text, "pooled_projection": pooled}
    if references:
        tensors["reference_latents"] = with_frames(references[0])
    return tensors, {} if guidance is None else {"guidance_scale": float(guidance)}


def forward(
    call: Call,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    pooled_projections: Tensor,
    timestep: Tensor,
    img_ids: Tensor,
    txt_ids: Tensor,
    guidance: Tensor | None = None,
) -> Tensor:
    text = encoder_hidden_states
    call.once("txt_ids", first_row(txt_ids), lambda ids: require_ids("txt_ids", ids, torch.zeros(text.shape[1], 3)))
    grids = call.once("img_ids", first_row(img_ids), lambda ids: grids_of("img_ids", ids, 1))
    return predict_packed(call, hidden_states, grids, timestep, text=text, pooled=pooled_projections, guidance=guidance)
