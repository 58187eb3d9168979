"""TransformerEngine's optimisers and multi-tensor ops. A tensor may be empty, and each may have its own type."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from upslope import _core


class _Optimiser(torch.optim.Optimizer):
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        raise NotImplementedError

    def _with_gradients(self, group: dict[str, Any], attribute: str = "grad") -> Iterator[tuple[Tensor, Tensor]]:
        for parameter in group["params"]:
            if (gradient := getattr(parameter, attribute, None)) is None:
                continue
            if gradient.is_sparse:
                raise ValueError(f"{type(self).__name__}: a gradient is sparse, but must be dense")
            increment_version(parameter)
            yield parameter, gradient


class FusedAdam(_Optimiser):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
    ) -> None:
        absent = {"amsgrad": amsgrad, "capturable": capturable, "store_param_remainders": store_param_remainders}
        for name in filter(absent.get, absent):
            raise ValueError(f"FusedAdam: {name} is not served")
        self._types = {"exp_avg": exp_avg_dtype, "exp_avg_sq": exp_avg_sq_dtype}
        self._types |= {"master_param": master_weight_dtype} if master_weights else {}
        for name, dtype in self._types.items():
            if dtype not in (torch.float32, torch.bfloat16):  # the narrower types would need scales
                raise ValueError(f"FusedAdam: {name} cannot be kept in {dtype}. Give float32 or bfloat16")
        self.adam_w_mode, self.use_decoupled_grad = adam_w_mode, use_decoupled_grad
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"bias_correction": bias_correction})

    def __getstate__(self) -> dict[str, Any]:
        own = ("_types", "adam_w_mode", "use_decoupled_grad")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def _step_group(self, group: dict[str, Any]) -> None:
        group["step"] = int(group.get("step", 0)) + 1
        step = group["step"] if group["bias_correction"] else 0
        how = _core.AdamStep(
            float(group["lr"]), group["betas"], group["eps"], group["weight_decay"], self.adam_w_mode, step
        )
        for parameter, gradient in self._with_gradients(group, "decoupled_grad" if self.use_decoupled_grad else "grad"):
            state = self.state[parameter]
            for name in self._types.keys() - state.keys():
                start = parameter.detach() if name == "master_param" else torch.zeros_like(parameter)
                state[name] = start.to(self._types[name], copy=True)
            weight = state.get("master_param", parameter)
            low = None if weight is parameter else parameter
            _core.adam_step(gradient, weight, state["exp_avg"], state["exp_avg_sq"], low, how)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch would round the state to each parameter's type."""
        super().load_state_dict(state_dict)
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for number, parameter in zip(numbers, parameters, strict=True):
            for name, value in state_dict["state"].get(number, {}).items():
                if name in self._types:
                    self.state[parameter][name] = value.to(parameter.device, self._types[name], copy=True)


class FusedSGD(_Optimiser):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("FusedSGD: nesterov needs a momentum, and no dampening")
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"nesterov": nesterov, "wd_after_momentum": wd_after_momentum})

    def _step_group(self, group: dict[str, Any]) -> None:
        settings = [group[name] for name in ("momentum", "dampening", "weight_decay", "nesterov")]
        decays_later = group.get("wd_after_momentum", self.defaults["wd_after_momentum"])
        for parameter, gradient in self._with_gradients(group):
            state = self.state[parameter]
            is_first = state.get("momentum_buffer") is None
            if is_first and group["momentum"]:
                state["momentum_buffer"] = torch.zeros_like(parameter)
            how = _core.SgdStep(float(group["lr"]), *settings, decays_later, is_first)
            _core.sgd_step(gradient, parameter, state.get("momentum_buffer"), how)


def multi_tensor_applier(op: Callable[..., Any], noop_flag: Tensor, tensor_lists: Any, *arguments: Any) -> Any:
    return op(0, noop_flag, tensor_lists, *arguments)


def multi_tensor_scale(chunk_size: int, noop_flag: Tensor, tensor_lists: Sequence[Any], scale: float) -> None:
    """Writes the first list, times `scale`, to the second. `noop_flag` becomes 1 if a value was not finite."""
    sources, places = map(list, tensor_lists)
    if sources or places:
        noop_flag.masked_fill_(_core.scale_all(sources, places, scale).isnan()[0], 1)
        increment_version(places)


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Sequence[Any], per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """The norm [1] of all the first list's tensors, and with `per_tensor` each one's."""
    tensors = tensor_lists[0]
    squares = _core.squared_norms()(*tensors)[0] if tensors else noop_flag.new_zeros(0, dtype=torch.float32)
    total = squares.sum(0, keepdim=True).sqrt()
    noop_flag.masked_fill_(~total[0].isfinite(), 1)
    return total, squares.sqrt() if per_tensor else squares[:0]


def multi_tensor_unscale_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Sequence[Any], inv_scale: Tensor, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    total, each = multi_tensor_l2norm(chunk_size, noop_flag, tensor_lists, per_tensor)
    return total * inv_scale.abs(), each * inv_scale.abs()
