"""diffusers' module stays whole, with its weights on the host. PEFT, fuse_lora() and save_pretrained() then work on it
as they always do, and Upslope reads what they have done before its next pass."""

import ctypes
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from upslope.standalone import Lora, Update
from upslope.standalone._snapshot import version_of

SAMPLED_BYTES = 512


class HostWeights:
    """Keeps the weights of `part` on the host, wherever `.to()` sends the `model` that it belongs to.

    The model's first parameter does move, since diffusers and accelerate take that one's device for the model's.
    """

    def __init__(self, model: Module, part: Module, on_move: Callable[[torch.device], None]) -> None:
        self._model, self._part, self._on_move = model, part, on_move
        vars(part)["_apply"] = self._apply
        self._apply(lambda x: x)

    def _apply(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Module:
        first = next(self._model.parameters())
        device = convert(first.new_empty(0)).device
        self._on_move(device)

        def keep(x: torch.Tensor) -> torch.Tensor:
            return x.to(device if x is first else "cpu", convert(x.new_empty(0)).dtype)

        return Module._apply(self._part, keep, recurse)


def fingerprint(x: torch.Tensor) -> tuple[Any, ...]:
    """Changes when a weight does. PEFT writes through `.data`, which PyTorch does not count, so it samples values."""
    sample = b""
    if type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu and x.is_contiguous():
        size = min(x.nbytes, SAMPLED_BYTES)
        sample = ctypes.string_at(x.data_ptr(), size) + ctypes.string_at(x.data_ptr() + x.nbytes - size, size)
    return x.data_ptr(), x.dtype, version_of(x), sample


class Weights:
    """A module's weights under their names in a checkpoint, and the layers that PEFT has given active adapters."""

    def __init__(self, modules: dict[str, Module]) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.adapted: list[tuple[str, Any]] = []
        for prefix, module in modules.items():
            self._add(prefix, module)

    def _add(self, prefix: str, module: Any) -> None:
        if "base_layer" in module._modules:
            if module.disable_adapters and module.merged:  # The layer's own forward would do this.
                module.unmerge()
            if not module.disable_adapters and not module.merged:
                self.adapted.append((prefix, module))
            self._add(prefix, module.base_layer)
            return
        for name, x in (module._parameters | module._buffers).items():
            if x is not None and name not in module._non_persistent_buffers_set:
                self.tensors[prefix + name] = x
        for name, child in module._modules.items():
            if child is not None:
                self._add(f"{prefix}{name}.", child)

    def fingerprint(self) -> list[Any]:
        return [(name, fingerprint(x)) for name, x in self.tensors.items()]

    def lora_fingerprint(self, scale: float) -> list[Any]:
        return [
            (prefix, scale, _scales_of(layer), [fingerprint(x) for x in layer.parameters()])
            for prefix, layer in self.adapted
        ]

    def loras(self, scale: float) -> list[Lora]:
        updates: dict[str, dict[str, Update]] = defaultdict(dict)
        for prefix, layer in self.adapted:
            adapters = _scales_of(layer)
            for adapter in adapters:
                updates[adapter] |= _updates_of(prefix, layer, adapter, len(adapters) == 1)
        return [Lora(own, scale) for own in updates.values()]


def _scales_of(layer: Any) -> dict[str, float]:
    """Returns the scale of each active adapter that a layer has."""
    return {adapter: float(layer.scaling[adapter]) for adapter in layer.active_adapters if adapter in layer.scaling}


def _updates_of(prefix: str, layer: Any, adapter: str, is_alone: bool) -> dict[str, Update]:
    if not hasattr(layer, "lora_A"):  # This is a LoKr or a LoHa.
        return {f"{prefix}weight": Update(layer.get_delta_weight(adapter))}
    is_dora = layer.use_dora[adapter]
    if adapter in layer.lora_variant and not (is_dora and is_alone):
        kind = "a DoRA that shares its layer with another adapter" if is_dora else "a variant of LoRA"
        raise ValueError(f"Upslope cannot run the adapter {adapter!r}: in {prefix[:-1]} it is {kind}. Call fuse_lora()")
    up, scale = layer.lora_B[adapter], _scales_of(layer)[adapter]
    magnitudes = layer.lora_magnitude_vector[adapter].weight if is_dora else None
    updates = {f"{prefix}weight": Update(up.weight, layer.lora_A[adapter].weight, scale, magnitudes)}
    return updates if up.bias is None else updates | {f"{prefix}bias": Update(up.bias, scale=scale)}
