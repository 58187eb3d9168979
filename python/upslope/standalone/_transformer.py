import json
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from upslope import _core
from upslope._groups import as_group, world
from upslope.standalone import _memory
from upslope.standalone._families import FAMILIES
from upslope.standalone._snapshot import Compare, Snapshot

MOST_BINDINGS = 8
MOST_ROWS_WITH_GRAPHS = 2


@dataclass(frozen=True)
class Update:
    """What a LoRA adds to one weight: scale * up @ down, or scale * up. DoRA also gives each row's magnitude."""

    up: torch.Tensor
    down: torch.Tensor | None = None
    scale: float = 1.0
    magnitudes: torch.Tensor | None = None


@dataclass(frozen=True)
class Lora:
    """Updates by their weights' names, such as "blocks.0.ffn.0.weight", in any layout that the family's files have."""

    updates: Mapping[str, Update]
    strength: float = 1.0


@dataclass
class _Binding:
    """What was computed once for a batch's conditioning."""

    inputs: Snapshot
    rows: list[Any]
    turn: int = 0  # It was last used in this turn. A turn is a run of calls with one timestep.


def _row_of(name: str, value: Any, row: int, rows: int) -> Any:
    if isinstance(value, torch.Tensor) and value.ndim > 0:
        if len(value) not in (1, rows):
            raise ValueError(f"{name} has a batch of {len(value)}, but the latents have one of {rows}")
        return value[row % len(value)].detach().unsqueeze(0)
    if isinstance(value, list | tuple) and name == "text":
        if len(value) != rows:
            raise ValueError(f"there are {len(value)} texts, but the latents have a batch of {rows}")
        return value[row].detach().unsqueeze(0)
    return [_row_of(name, item, row, rows) for item in value] if isinstance(value, list | tuple) else value


class Transformer:
    """A diffusion transformer of any family, which predicts the velocity of a batch of latents.

    `shortcuts` are `preset`, `quantize` and the other flags of docs/shortcuts.md. The degrees split each pass among the
    ranks of `group`, by default all of them, which must then make the same calls.
    """

    def __init__(
        self,
        stored: Any,
        *,
        dtype: torch.dtype = torch.bfloat16,
        ulysses_degree: int = 1,
        ring_degree: int = 1,
        tensor_parallel_degree: int = 1,
        group: Any = None,
        **shortcuts: Any,
    ) -> None:
        self.family: str = stored.family
        self.config: dict[str, Any] = json.loads(stored.config)  # This has diffusers' keys.
        self.in_channels, self.out_channels, self.patch = stored.sizes
        self.dtype = dtype
        self.device: torch.device | None = None  # This is None while the weights are on no device.
        self.computed_passes = 0  # This counts each row's passes, except those that a step cache skipped.
        self._stored = self._with_loras = stored
        self._shortcuts = {
            name: [] if value is True else [str(value)]
            for name, value in shortcuts.items()
            if value is not None and value is not False
        }
        # The bytes that load() will put on a card. Finding them also checks every weight and option.
        self.planned_bytes: int = stored.dry_load(_memory.example("cpu", dtype), self._shortcuts)
        self._degrees = [tensor_parallel_degree, ulysses_degree, ring_degree]
        self._group = self._group_for(self._degrees, group)
        self._loaded: Any = None
        self._resident_share = 1.0
        self._bindings: list[_Binding] = []
        self._timesteps: list[float] = []
        self._turn = 0

    @classmethod
    def from_tensors(
        cls, config: Mapping[str, Any], weights: Mapping[str, torch.Tensor], **options: Any
    ) -> "Transformer":
        """`config` is diffusers', with its `_class_name`. Weights on the host are used in place, so must not change."""
        return cls(_core.StoredTransformer.of(_memory.as_json(config), _memory.all_stored(weights)), **options)

    @classmethod
    def from_file(
        cls,
        model: str | os.PathLike[str],
        transformer: str | os.PathLike[str] = "",
        component: str = "transformer",
        **options: Any,
    ) -> "Transformer":
        """Reads a file or a folder as --model does, and any `transformer` as the flag of `component` does."""
        return cls(_core.StoredTransformer.open(os.fspath(model), component, os.fspath(transformer)), **options)

    @staticmethod
    def _group_for(degrees: list[int], group: Any) -> Any:
        named = "tensor_parallel_degree, ulysses_degree and ring_degree"
        if not all(isinstance(degree, int) and degree >= 1 for degree in degrees):
            raise ValueError(f"{named} are {degrees}, but each must be a whole number from 1")
        if math.prod(degrees) == 1 and group is None:
            return None
        ranks = as_group(group) or world()
        if ranks.size != math.prod(degrees):
            raise ValueError(
                f"{named} take {math.prod(degrees)} ranks together, but there are {ranks.size}. Start as many with "
                "torchrun, or give a `group` of that size"
            )
        return ranks

    @property
    def loaded_bytes(self) -> int:
        """The bytes of the weights that are on the device now."""
        return self._loaded.bytes if self._loaded else 0

    def load(self, device: torch.device | str, resident_share: float = 1.0) -> None:
        """Puts the weights on a device. Only `resident_share` of the blocks stay there, and the rest stream in."""
        like = _memory.example(device, self.dtype)
        with _memory.turn_on(self.device):
            if (self.device, self._resident_share) == (like.device, resident_share):
                return
            self.unload()
            _memory.empty_cache(like.device)
            self._loaded = self._with_loras.load(like, self._shortcuts, resident_share, self._degrees, self._group)
            self.device, self._resident_share = like.device, resident_share
            _memory.loaded_models.add(self)

    def unload(self) -> None:
        """Gives all of its memory on the device back to the driver."""
        with _memory.turn_on(self.device):
            self.forget()
            self._loaded = self.device = None

    def forget(self) -> None:
        """Drops what was computed for each conditioning, and the step caches. A sampler's end is the time for this."""
        with _memory.turn_on(self.device):
            for binding in self._bindings:
                binding.rows.clear()  # A traceback may still refer to a binding.
            self._bindings.clear()

    def set_loras(self, loras: Sequence[Lora]) -> None:
        """Replaces all LoRAs. If one does not fit, nothing changes."""
        changed = self._stored
        for lora in loras:
            items = [
                (name, u.scale, *(x if x is None else _memory.stored(name, x) for x in (u.up, u.down, u.magnitudes)))
                for name, u in lora.updates.items()
            ]
            changed = changed.with_lora(items, lora.strength)
        with _memory.turn_on(self.device):
            device, self._with_loras = self.device, changed
            if device is None:
                return
            self.forget()
            loaded, self._loaded, self.device = self._loaded, None, None  # An exception leaves it half swapped.
            if loaded.swap_loras(changed, _memory.example(device, self.dtype)):
                self._loaded, self.device = loaded, device
                return
            del loaded
            self.load(device, self._resident_share)

    def __call__(
        self,
        latents: torch.Tensor,
        timestep: float | Sequence[float],
        *,
        schedule: Sequence[float] = (),
        compare: Compare = Compare.VALUES,
        key: object = None,
        **conditioning: Any,
    ) -> torch.Tensor:
        """Returns the velocity, noise minus data, of latents [batch, channels, height, width] or latents with frames.

        Timesteps run from 1000 at pure noise to 0. There is one for the batch, or one for each row, and `schedule` has
        all of the sampler's. docs/diffusers.md lists each family's `conditioning`. Calls with different `key`s never
        share a step cache, even if their conditioning is the same.
        """
        timesteps = [float(t) for t in timestep] if isinstance(timestep, Sequence) else [float(timestep)]
        if latents.ndim not in (4, 5) or len(timesteps) not in (1, len(latents)):
            raise ValueError(
                f"there are {len(timesteps)} timesteps and latents {list(latents.shape)}, but the latents must have 4 "
                "or 5 axes, and one timestep or one for each row"
            )
        clips = latents.detach().unsqueeze(2) if latents.ndim == 4 else latents.detach()
        conditioning = {name: value for name, value in conditioning.items() if value is not None}
        with _memory.turn_on(self.device):
            if self.device is None:
                self.load(latents.device, self._resident_share)
            self._turn += timesteps != self._timesteps
            self._timesteps = timesteps
            binding = self._binding_for(clips, [float(t) for t in schedule], conditioning, compare, key)
            velocity = clips.new_empty((len(clips), self.out_channels, *clips.shape[2:]))
            for row in range(len(clips)):
                own = slice(row, row + 1)
                before = binding.rows[row].computed
                self._run(
                    partial(binding.rows[row].predict, clips[own], timesteps[row % len(timesteps)], velocity[own])
                )
                self.computed_passes += binding.rows[row].computed - before
        return _memory.without_gradient(velocity.squeeze(2) if latents.ndim == 4 else velocity)

    def _run(self, work: Callable[[], Any]) -> Any:
        # One rank of several cannot try again, since the others have gone on.
        return work() if self._group or self.device is None else _memory.with_room(self.device, work)

    def _binding_for(
        self, clips: torch.Tensor, schedule: list[float], conditioning: dict[str, Any], compare: Compare, key: object
    ) -> _Binding:
        inputs = [key, list(clips.shape), schedule, conditioning]
        found = next((binding for binding in self._bindings if binding.inputs.matches(inputs, compare)), None)
        if found is None:
            self._bindings = [old for old in self._bindings if old.turn >= self._turn - 1][1 - MOST_BINDINGS :]
            rows = [self._bind(clips, row, schedule, conditioning) for row in range(len(clips))]
            found = _Binding(Snapshot(inputs), rows)
            self._bindings.append(found)
        found.turn = self._turn
        return found

    def _bind(self, clips: torch.Tensor, row: int, schedule: list[float], conditioning: dict[str, Any]) -> Any:
        own = {name: _row_of(name, value, row, len(clips)) for name, value in conditioning.items()}
        tensors, settings = FAMILIES[self.family].bind(self, **own)
        if self._group:
            self._require_agreement("latents", clips[row].flatten())
            self._require_agreement("prompts", own["text"][0].float().mean(0).flatten())
        may_use_graph = len(clips) <= MOST_ROWS_WITH_GRAPHS
        bound = self._run(
            partial(self._loaded.bind, clips[row : row + 1], tensors, json.dumps(settings), schedule, may_use_graph)
        )
        for warning in bound.warnings:
            warnings.warn(warning, stacklevel=1)
        return bound

    def _require_agreement(self, what: str, values: torch.Tensor) -> None:
        """Ranks that drew noise of their own would mix their pictures. Rounding may differ from card to card."""
        sample = values[:16].float()
        samples = sample.new_zeros(self._group.size, len(sample))
        samples[self._group.rank] = sample
        (samples,) = _core.sum_over(self._group)(samples)
        if (samples - samples[0]).norm(dim=1).max() > 0.05 * samples[0].norm():
            raise ValueError(
                f"the ranks have different {what}, but they compute each pass together. Give every rank the same "
                "prompt and the same seed"
            )
