"""Liger-Kernel's norms, rotary embedding and gated activations.

Norms always compute in fp32 and round once, and never write to a gradient that they are given. So `casting_mode`,
`in_place` and `row_mode` are accepted and ignored.
"""

from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from upslope import _core
from upslope.torch._function import function
from upslope.torch._library import Plan, Spec
from upslope.torch._rotary import unfused_rope
from upslope.torch._sharded import on_shards


@function(_core.plain_rms_norm)
def rms_norm(x: Tensor, weight: Tensor | None, **options: Any) -> Plan:
    return Plan([x])


@function(_core.add_rms_norm)
def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, **options: Any) -> Plan:
    return Plan([x, x], unread_inputs=(0, 1), read_outputs=(1,))


@function(_core.modulated_rms_norm)
def _modulated_rms_norm(x: Tensor, *others: Tensor | None, **options: Any) -> Plan:
    return Plan([x])


@function(_core.plain_layer_norm)
def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, **options: Any) -> Plan:
    return Plan([x])


@function(_core.group_norm)
def _group_norm(x: Tensor, weight: Tensor, bias: Tensor, **options: Any) -> Plan:
    return Plan([x])


@function(_core.rotate)
def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Plan:
    return Plan([q, k], unread_inputs=(0, 1))


@function(_core.swiglu)
def _swiglu(a: Tensor, b: Tensor) -> Plan:
    return Plan([a])


@function(_core.geglu)
def _geglu(a: Tensor, b: Tensor) -> Plan:
    return Plan([a])


@function(_core.gated_mlp)
def gated_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, *, is_gelu: bool) -> Plan:
    rows = x.shape[:-1]
    return Plan([Spec((*rows, len(down)), x.dtype)], kept_bytes=[prod(rows) * len(gate) * x.itemsize] * 2)


@function(_core.causal_attention)
def causal_attention(q: Tensor, k: Tensor, v: Tensor, *, scale: float) -> Plan:
    """The tensors are [batch, tokens, heads, dim]. The backward pass reads each query's fp32 log-sum-exp."""
    return Plan([q], read_outputs=(0,), kept_bytes=[4 * prod(q.shape[:3])])


def _gain(size: int, init_fn: str) -> nn.Parameter:
    if init_fn not in ("ones", "zeros"):
        raise ValueError(f'init_fn is {init_fn!r}, but must be "ones" or "zeros"')
    return nn.Parameter(getattr(torch, init_fn)(size))


def _bias(size: int, is_drawn: bool) -> nn.Parameter:
    """Liger's norms always have a bias. Their `bias` argument only chooses between random values and zeros."""
    return nn.Parameter(torch.randn(size) if is_drawn else torch.zeros(size))


class _RMSNorm(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = True,
        row_mode: bool | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__()
        self.weight = _gain(hidden_size, init_fn) if elementwise_affine else None
        self.hidden_size, self.variance_epsilon, self.offset = hidden_size, eps, offset


class RMSNorm(_RMSNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        norm = partial(rms_norm, epsilon=self.variance_epsilon, offset=self.offset)
        return on_shards(norm, [hidden_states], [self.weight], whole_axes=1)[0]


class FusedAddRMSNorm(_RMSNorm):
    def forward(self, hidden_states: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
        """Returns the norm of hidden_states + residual, and that sum."""
        norm = partial(_add_rms_norm, epsilon=self.variance_epsilon, offset=self.offset)
        return on_shards(norm, [hidden_states, residual], [self.weight], whole_axes=1)


class ModulatedRMSNorm(_RMSNorm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        """Liger's constructor for this norm has no `row_mode` argument before `elementwise_affine`."""
        if len(arguments) > 6:
            arguments = (*arguments[:6], None, *arguments[6:])
        super().__init__(*arguments, **options)

    def forward(self, hidden_states: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
        """(1 + scale) * norm + shift."""
        return _modulated_rms_norm(
            hidden_states, self.weight, scale, shift, epsilon=self.variance_epsilon, offset=self.offset
        )[0]


class LayerNorm(nn.Module):
    def __init__(self, hidden_size: int, eps: float = 1e-6, bias: bool = False, init_fn: str = "ones") -> None:
        super().__init__()
        self.weight, self.bias = _gain(hidden_size, init_fn), _bias(hidden_size, bias)
        self.variance_epsilon = eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        norm = partial(_layer_norm, epsilon=self.variance_epsilon)
        return on_shards(norm, [hidden_states], [self.weight, self.bias], whole_axes=1)[0]


class GroupNorm(nn.Module):
    def __init__(
        self, num_channels: int, num_groups: int, eps: float = 1e-6, bias: bool = False, init_fn: str = "ones"
    ) -> None:
        super().__init__()
        self.weight, self.bias = _gain(num_channels, init_fn), _bias(num_channels, bias)
        self.num_groups, self.variance_epsilon = num_groups, eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        return _group_norm(
            hidden_states, self.weight, self.bias, groups=self.num_groups, epsilon=self.variance_epsilon
        )[0]


def rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: object = None, unsqueeze_dim: int = 1
) -> tuple[Tensor, ...]:
    """Applies RoPE as transformers does. q and k are [batch, heads, tokens, dim], and the tables have no head axis."""
    if unsqueeze_dim != 1:
        raise ValueError(f"rotary_pos_emb: unsqueeze_dim is {unsqueeze_dim}, but only 1 is served")
    if q.ndim != 4 or k.ndim != 4:
        raise ValueError(
            f"rotate: q is {list(q.shape)} and k {list(k.shape)}, but both must be [batch, heads, tokens, dim]"
        )
    if cos.requires_grad or sin.requires_grad:  # The kernel computes no gradient for the tables.
        return tuple(unfused_rope(x, cos.unsqueeze(-3), sin.unsqueeze(-3)) for x in (q, k))
    q, k = _rotate(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
    return q.transpose(1, 2), k.transpose(1, 2)


def swiglu(a: Tensor, b: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Tensor:
    """silu(gate_multiplier * a) * b * down_multiplier."""
    (y,) = on_shards(_swiglu, [a if gate_multiplier == 1 else gate_multiplier * a, b])
    return y if down_multiplier == 1 else down_multiplier * y


def geglu(a: Tensor, b: Tensor) -> Tensor:
    """gelu(a) * b, with GELU's tanh approximation."""
    return on_shards(_geglu, [a, b])[0]
