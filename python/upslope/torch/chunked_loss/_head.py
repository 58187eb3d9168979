"""What the losses need of a model's logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from upslope.torch._losses import FusedLinearCrossEntropyLoss


class Head(NamedTuple):
    """The logits of `hidden` [batch, tokens, width], before they are computed."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None

    def log_probabilities(self, target: Tensor, ignore_index: int = -100, temperature: float = 1.0) -> Tensor:
        """Of each token's target, in fp32, and 0 where that is ignored. They are made a chunk of tokens at a time."""
        if target.shape != self.hidden.shape[:-1]:
            raise ValueError(f"the targets are {list(target.shape)}, but the input is {list(self.hidden.shape)}")
        hidden, bias = self.hidden.flatten(0, -2), self.bias
        if temperature != 1:
            hidden, bias = hidden / temperature, None if bias is None else bias / temperature
        loss = FusedLinearCrossEntropyLoss(ignore_index=ignore_index, reduction="none")
        return -loss(self.weight, hidden, target.flatten(), bias).view(target.shape)

    @torch.no_grad()
    def logit_sums(self) -> Tensor:
        """For each sequence. The head is linear, so its rows can be summed first."""
        sums = (self.hidden.sum(1, dtype=torch.float32) * self.weight.sum(0, dtype=torch.float32)).sum(1)
        return sums if self.bias is None else sums + self.hidden.shape[1] * self.bias.sum(dtype=torch.float32)


def reference_head(is_used: bool, hidden: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Head | None:
    """The frozen model's, which gets no gradient."""
    if not is_used:
        return None
    if hidden is None or weight is None:
        raise ValueError("use_ref_model needs ref_input and ref_weight")
    return Head(hidden.detach(), weight.detach(), None if bias is None else bias.detach())
