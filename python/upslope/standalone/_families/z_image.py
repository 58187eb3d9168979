from typing import Any

import torch
from torch import Tensor

from upslope.standalone._families.common import Bound, Call

NAME = "Z-Image"
PROCESSORS = {"ZSingleStreamAttnProcessor"}


def bind(model: Any, text: Tensor) -> Bound:
    return {"text_embedding": text}, {}


def forward(call: Call, x: list[Tensor], t: Tensor, cap_feats: list[Tensor]) -> list[Tensor]:
    if not all(isinstance(latents, Tensor) and latents.shape == x[0].shape for latents in x):
        raise ValueError("x has several pictures in a row, or rows of different sizes. Upslope takes neither")
    # The model's own time and velocity run from the noise towards the picture.
    return list(-call.predict(torch.stack(list(x)), t, lambda time: 1000 - 1000 * time, text=cap_feats))
