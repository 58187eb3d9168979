"""The one bridge between PyTorch's autograd and the functions of upslope._core."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from upslope import _core


class Upslope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Any, sums: tuple[torch.Tensor | None, ...], *inputs: torch.Tensor | None) -> Any:
        ctx.recorded = _core.Recorded(function)
        outputs, constant, saved = ctx.recorded.forward(inputs, ctx.needs_input_grad[2:], sums)
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        return (_guarded_backward if torch.is_grad_enabled() else _backward)(ctx, *gradients)


def _backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
    return None, None, *ctx.recorded.backward(ctx.saved_tensors, gradients)


_guarded_backward = once_differentiable(_backward)


def call(
    function: Any, *inputs: torch.Tensor | None, sums: Mapping[int, torch.Tensor] | None = None
) -> tuple[Any, ...]:
    """The outputs of a `_core.Function`, with gradients.

    `sums` has standing fp32 tensors, such as a weight's `main_grad`, by their inputs' places. Those inputs' gradients
    are added to them, and PyTorch gets None.
    """
    if torch.is_grad_enabled():
        for tensor in inputs:
            if getattr(tensor, "requires_grad", False):
                return Upslope.apply(function, tuple(map(sums.get, range(len(inputs)))) if sums else (), *inputs)
    return function(*inputs)


def autocast(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The operands of a product, in the type that torch.autocast asks for."""
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device):
        return tensors
    return tuple(tensor.to(torch.get_autocast_dtype(device)) for tensor in tensors)
