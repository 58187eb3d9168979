from typing import Any

from torch import Tensor

from upslope.standalone._families.common import Bound, Call

NAME = "SD3"
PROCESSORS = {"JointAttnProcessor2_0"}


def bind(model: Any, text: Tensor, pooled: Tensor) -> Bound:
    return {"text_embedding": text, "pooled_projection": pooled}, {}


def forward(
    call: Call, hidden_states: Tensor, encoder_hidden_states: Tensor, pooled_projections: Tensor, timestep: Tensor
) -> Tensor:
    return call.predict(hidden_states, timestep, float, text=encoder_hidden_states, pooled=pooled_projections)
