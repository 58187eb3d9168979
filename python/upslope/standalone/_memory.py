"""Weights on their way to a device, and sharing that device's memory with PyTorch."""

import atexit
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar
from weakref import WeakSet

import torch

T = TypeVar("T")

STORED_TYPES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}

# All models on a device queue their work on one stream, so they take turns.
_lock = threading.RLock()
loaded_models: WeakSet[Any] = WeakSet()


@atexit.register
def _unload_all() -> None:
    """Runs before the vendors' libraries are finalised, since that handler was registered first."""
    for model in list(loaded_models):
        model.unload()


@contextmanager
def turn_on(device: torch.device | None) -> Iterator[None]:
    """Takes the lock. Freeing a card's memory makes that card the current one, so this also restores PyTorch's."""
    with _lock, torch.cuda.device(device) if device is not None and device.type == "cuda" else nullcontext():
        yield


def stored(name: str, weight: torch.Tensor) -> tuple[torch.Tensor, str]:
    """Returns a weight as the bindings take it. One that is contiguous and on the host is not copied."""
    if type(weight) not in (torch.Tensor, torch.nn.Parameter) or weight.dtype not in STORED_TYPES or weight.is_meta:
        raise ValueError(
            f"{name} is a {type(weight).__name__} of {weight.dtype} on {weight.device}, but Upslope takes plain "
            "floating-point weights. Load them without quantisation or offloading, and give `quantize` instead"
        )
    return weight.detach().cpu().contiguous(), STORED_TYPES[weight.dtype]


def all_stored(weights: Mapping[str, torch.Tensor]) -> dict[str, tuple[torch.Tensor, str]]:
    return {name: stored(name, weight) for name, weight in weights.items()}


def as_json(config: Mapping[str, Any]) -> str:
    return json.dumps(dict(config), default=str)


def example(device: torch.device | str, dtype: torch.dtype) -> torch.Tensor:
    """Returns an empty tensor, which tells the bindings where and in what type to compute."""
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"dtype is {dtype}, but Upslope computes in torch.float32, torch.bfloat16 or torch.float16")
    return torch.empty(0, device=device, dtype=dtype)


def empty_cache(device: torch.device) -> None:
    """Makes PyTorch give back the memory that it keeps for reuse, which Upslope's pool cannot reach."""
    if device.type != "cpu":
        getattr(torch, device.type).empty_cache()


def with_room(device: torch.device, work: Callable[[], T]) -> T:
    try:
        return work()
    except MemoryError:
        empty_cache(device)
        return work()


def without_gradient(result: torch.Tensor) -> torch.Tensor:
    """Where autograd is on, makes a backward through `result` an error, and not a gradient that is silently missing."""

    def refuse(gradient: torch.Tensor) -> None:
        raise RuntimeError("Upslope's pass has no gradients. To train, or to guide by a gradient, use PyTorch's model")

    if not torch.is_grad_enabled():
        return result
    result.requires_grad_().register_hook(refuse)
    return result.clone()
