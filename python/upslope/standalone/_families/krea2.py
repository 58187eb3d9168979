from typing import Any

import torch
from torch import Tensor

from upslope.standalone._families.common import Bound, Call, Grid, grids_of, kept_tokens, predict_packed, require_ids

NAME = "Krea 2"
PROCESSORS = {"Krea2AttnProcessor"}


def bind(model: Any, text: Tensor, text_mask: Tensor | None = None) -> Bound:
    # The text has no positions, so its masked tokens can be left out wherever they are.
    kept = text if text_mask is None else text[:, kept_tokens(text, text_mask)]
    return {"hidden_states": kept.flatten(2)}, {}


def forward(
    call: Call,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    position_ids: Tensor,
    encoder_attention_mask: Tensor | None = None,
) -> Tensor:
    def read(ids: Tensor) -> list[Grid]:
        length = encoder_hidden_states.shape[1]
        require_ids("position_ids", ids[:length], torch.zeros(length, 3))
        require_ids("position_ids", ids[:, 0], torch.zeros(len(ids)))
        return grids_of("position_ids", ids[length:], 1)

    grids = call.once("position_ids", position_ids, read)
    text = {"text": encoder_hidden_states, "text_mask": encoder_attention_mask}
    return predict_packed(call, hidden_states, grids, timestep, is_last=False, **text)
