from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from upslope.standalone._families.common import Bound, Call, first_row, grids_of, numbered, predict_packed, require_ids

NAME = "FLUX.2 klein"
PROCESSORS = {"Flux2AttnProcessor", "Flux2ParallelSelfAttnProcessor"}


def bind(model: Any, text: Tensor, references: Sequence[Tensor] = ()) -> Bound:
    return {"text_embedding": text} | numbered("reference", references), {}


def forward(
    call: Call, hidden_states: Tensor, encoder_hidden_states: Tensor, timestep: Tensor, img_ids: Tensor, txt_ids: Tensor
) -> Tensor:
    def check_text(ids: Tensor) -> None:
        places = torch.arange(encoder_hidden_states.shape[1])
        require_ids("txt_ids", ids, torch.nn.functional.pad(places[:, None], (3, 0)))

    call.once("txt_ids", first_row(txt_ids), check_text)
    grids = call.once("img_ids", first_row(img_ids), lambda ids: grids_of("img_ids", ids, 10))
    return predict_packed(call, hidden_states, grids, timestep, text=encoder_hidden_states)
