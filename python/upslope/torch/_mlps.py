"""Liger-Kernel's gated MLPs, with the parameter names of the models that they are for."""

from typing import Any

from torch import Tensor, nn

from upslope.torch._fused import geglu, swiglu


def _require_silu(module: nn.Module, config: Any) -> None:
    if config.hidden_act not in ("silu", "swish"):
        raise ValueError(f'{type(module).__name__}: hidden_act is {config.hidden_act!r}, but must be "silu" or "swish"')


class GatedMLP(nn.Module):
    def __init__(self, config: Any, intermediate_size: int | None = None) -> None:
        super().__init__()
        if getattr(config, "mlp_bias", False):
            raise ValueError(f"{type(self).__name__}: mlp_bias is not served. Use `patch`, which keeps the model's MLP")
        self.config, self.hidden_size = config, config.hidden_size
        self.intermediate_size = intermediate_size or config.intermediate_size
        self.gate_proj = nn.Linear(self.hidden_size, self.intermediate_size, bias=False)
        self.up_proj = nn.Linear(self.hidden_size, self.intermediate_size, bias=False)
        self.down_proj = nn.Linear(self.intermediate_size, self.hidden_size, bias=False)


class SwiGLUMLP(GatedMLP):
    def __init__(self, config: Any, intermediate_size: int | None = None) -> None:
        _require_silu(self, config)
        super().__init__(config, intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


class GEGLUMLP(GatedMLP):
    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(geglu(self.gate_proj(x), self.up_proj(x)))


class Phi3SwiGLUMLP(nn.Module):
    def __init__(self, config: Any) -> None:
        _require_silu(self, config)
        super().__init__()
        self.gate_up_proj = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(*self.gate_up_proj(x).chunk(2, -1)))
