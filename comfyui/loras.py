"""Turns the patches that ComfyUI's LoRA loaders record into Upslope's updates."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import comfy.lora
import torch

from upslope.standalone import Lora, Update

from .families import refusal

# Each of these adapters only adds to a weight, unless its `weights` have DoRA's magnitudes in this place.
PLACES_OF_MAGNITUDES = {"lora": 4, "loha": 7, "lokr": 8}


class Patch(NamedTuple):
    strength: float
    adapter: Any  # This may also be a kind, such as "diff", and its tensors.
    strength_model: float
    window: tuple[int, int, int] | None  # The patch is for only this axis, start and length of a fused weight.
    function: Any

    @property
    def kind(self) -> str:
        if isinstance(self.adapter, tuple):
            return "diff" if len(self.adapter) == 1 else self.adapter[0]
        return self.adapter.name

    @property
    def is_additive(self) -> bool:
        place = PLACES_OF_MAGNITUDES.get(self.kind)
        return self.kind == "diff" or (place is not None and self.adapter.weights[place] is None)

    @property
    def is_low_rank(self) -> bool:
        if self.kind != "lora" or self.function is not None or (self.window and self.window[0] != 0):
            return False
        return all(extra is None for extra in self.adapter.weights[3:])


def low_rank_update(name: str, patch: Patch, rows: int) -> Update:
    up, down, alpha = patch.adapter.weights[:3]
    up, down = up.flatten(1), down.flatten(1)
    if patch.window:
        _, start, count = patch.window
        if len(up) != count:
            raise ValueError(
                f"a LoRA has {len(up)} rows for a part of {name} that has {count}. It is for another model"
            )
        up = torch.nn.functional.pad(up, (0, 0, start, rows - start - count))
    return Update(up, down, patch.strength * (1 if alpha is None else alpha / len(down)))


def full_update(name: str, patches: list[Patch], base: torch.Tensor, dtype: torch.dtype) -> Update:
    """Has ComfyUI patch `base`, so every kind of adapter means what it does there. It only logs one that misfits."""
    faults: list[logging.LogRecord] = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = faults.append  # type: ignore[method-assign,assignment]
    logging.root.addHandler(handler)
    try:
        patched = comfy.lora.calculate_weight(patches, base.clone(), name)
    finally:
        logging.root.removeHandler(handler)
    for message in (fault.getMessage() for fault in faults):
        if name in message:
            raise ValueError(f"a LoRA does not fit {name}: {message}")
    if patched.shape != base.shape:
        raise refusal(f"a LoRA that changes the shape of {name}")
    return Update((patched - base).to(dtype))


def updates_of(network: Any, name: str, shape: torch.Size, patches: list[Patch]) -> list[Update]:
    dtype = network.upslope.dtype
    if not all(patch.is_additive for patch in patches):
        base = network.weight_file.values(name)
        if base is None:
            raise ValueError(
                f"a DoRA or a like adapter needs the values of {name}, which this file packs or renames. Use a 16-bit, "
                "fp8 or GGUF file with ComfyUI's names"
            )
        return [full_update(name, patches, base, dtype)]
    updates = [low_rank_update(name, patch, shape[0]) for patch in patches if patch.is_low_rank]
    if others := [patch for patch in patches if not patch.is_low_rank]:
        updates.append(full_update(name, others, torch.zeros(shape), dtype))
    return updates


def loras_of(network: Any, patches: Mapping[str, list[tuple[Any, ...]]]) -> list[Lora]:
    """A `Lora` updates each weight once, so the first has every weight's first update, and so on."""
    weights = network.state_dict()
    layers: dict[int, dict[str, Update]] = {}
    for key, recorded in patches.items():
        name = key.removeprefix("diffusion_model.")
        own = [Patch(*patch[:5]) for patch in recorded]
        if any(isinstance(patch.adapter, list) or patch.strength_model != 1 for patch in own):
            raise refusal("model merging")
        for i, update in enumerate(updates_of(network, name, weights[name].shape, own)):
            layers.setdefault(i, {})[name] = update
    return [Lora(updates) for updates in layers.values()]
