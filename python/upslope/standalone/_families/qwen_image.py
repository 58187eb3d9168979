from collections.abc import Sequence
from typing import Any

from torch import Tensor

from upslope.standalone._families.common import Bound, Call, grids_in, numbered, predict_packed, without_padding

NAME = "Qwen-Image"
PROCESSORS = {"QwenDoubleStreamAttnProcessor2_0"}


def bind(model: Any, text: Tensor, text_mask: Tensor | None = None, references: Sequence[Tensor] = ()) -> Bound:
    return {"text_embedding": without_padding(text, text_mask)} | numbered("reference", references), {}


def forward(
    call: Call,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    img_shapes: Any,
    encoder_hidden_states_mask: Tensor | None = None,
) -> Tensor:
    text = {"text": encoder_hidden_states, "text_mask": encoder_hidden_states_mask}
    return predict_packed(call, hidden_states, grids_in(img_shapes), timestep, is_last=False, **text)
