"""diffusers' methods for loading and choosing LoRAs."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from upslope import _core
from upslope._calls import ACCELERATE, Listener, Progress, errors_in_keywords

LORA_FLAGS = ("lora", "lora_high_noise", "lora_low_noise")


@dataclass(frozen=True)
class Adapter:
    flag: str
    file: Path
    components: tuple[str, ...] = ()
    weight: float = 1
    folder: object = None  # This keeps the file of a state dict.

    def as_flag(self) -> tuple[str, str]:
        return self.flag, f"{self.file}:{self.weight}"


@dataclass(frozen=True)
class Adapters:
    """PEFT's state. A fused adapter stays in force when it is unloaded, and is then `permanent`."""

    loaded: Mapping[str, Adapter] = field(default_factory=dict)
    active: tuple[str, ...] = ()
    is_enabled: bool = True
    fused: tuple[str, ...] = ()
    permanent: tuple[Adapter, ...] = ()

    def as_flags(self) -> list[tuple[str, str]]:
        chosen = self.fused or (self.active if self.is_enabled else ())
        return [adapter.as_flag() for adapter in self.permanent_and(chosen)]

    def permanent_and(self, names: Sequence[str]) -> tuple[Adapter, ...]:
        return (*self.permanent, *(self.loaded[name] for name in names))

    def require_within(self, names: Sequence[str], components: Sequence[str] | None) -> None:
        changed = {component for name in names for component in self.loaded[name].components}
        if components is not None and not changed <= set(components):
            raise ValueError(f"components must hold all of {sorted(changed)}, since an adapter is fused whole")

    def names(self, given: str | Sequence[str]) -> tuple[str, ...]:
        names = (given,) if isinstance(given, str) else tuple(given)
        if len(set(names)) < len(names) or not set(names) <= set(self.loaded):
            raise ValueError(f"adapter_names is {list(names)}, but must name each once, from {list(self.loaded)}")
        return names


class LoraMixin:
    """A change takes effect at the next call, which rewrites only the weights that the old or new LoRAs touch."""

    _generator: Any
    _adapters: Adapters

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: str | os.PathLike[str] | Mapping[str, Any],
        adapter_name: str | None = None,
        *,
        weight_name: str | None = None,
        subfolder: str | None = None,
        load_into_transformer_2: bool = False,
        hub: str = "huggingface",
        progress: Progress | None = None,
        **others: object,
    ) -> None:
        """Loads a file, a folder, a hub's ORG/NAME or a state dict, and makes it the only active adapter."""
        _refuse("load_lora_weights", others)
        source, state, folder = pretrained_model_name_or_path_or_dict, self._adapters, None
        name = self._free_name() if adapter_name is None else adapter_name
        if name in state.loaded:
            raise ValueError(f"the adapter name {name!r} is already in use. Give another, or call delete_adapters")
        if subfolder and not weight_name:
            raise ValueError("subfolder needs a weight_name")
        if isinstance(source, Mapping):
            from safetensors.torch import save_file

            folder = tempfile.TemporaryDirectory()
            tensors = {key: tensor.detach().contiguous().clone() for key, tensor in source.items()}
            save_file(tensors, source := Path(folder.name) / "state_dict.safetensors")
        inside = f"{subfolder}/{weight_name}" if subfolder else weight_name or ""
        with errors_in_keywords():
            file = _core.find_lora(os.fspath(source), inside, hub, Listener(progress))
        adapter = self._tried(Adapter("lora_low_noise" if load_into_transformer_2 else "lora", file, folder=folder))
        if {"transformer", "transformer_2"} <= set(adapter.components):  # diffusers loads into one of the two.
            adapter = self._tried(replace(adapter, flag="lora_high_noise"))
        self._use(loaded={**state.loaded, name: adapter}, active=(name,), fused=())

    def set_adapters(
        self, adapter_names: str | Sequence[str], adapter_weights: float | Sequence[float | None] | None = None
    ) -> None:
        names = self._adapters.names(adapter_names)
        weights = adapter_weights if isinstance(adapter_weights, Sequence) else [adapter_weights] * len(names)
        if len(weights) != len(names):
            raise ValueError(f"there are {len(weights)} adapter_weights for {len(names)} adapters. Give one for each")
        loaded = dict(self._adapters.loaded)
        for name, weight in zip(names, weights, strict=True):
            if isinstance(weight, Mapping):
                raise ValueError(f"adapter_weights has a dict, but an adapter has one weight here. {ACCELERATE}")
            loaded[name] = replace(loaded[name], weight=1 if weight is None else float(weight))
        self._use(loaded=loaded, active=names, fused=())

    def get_active_adapters(self) -> list[str]:
        return list(self._adapters.active)

    def get_list_adapters(self) -> dict[str, list[str]]:
        """Returns the adapters that are loaded, by the components that they change."""
        listed: dict[str, list[str]] = {}
        for name, adapter in self._adapters.loaded.items():
            for component in adapter.components:
                listed.setdefault(component, []).append(name)
        return listed

    def disable_lora(self) -> None:
        self._use(is_enabled=False, fused=())

    def enable_lora(self) -> None:
        self._use(is_enabled=True)

    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        """If that leaves no adapter active, the first of the others becomes so, as in PEFT."""
        state = self._adapters
        names = state.names(adapter_names)
        if state.fused:
            raise ValueError("adapters are fused. Call unfuse_lora first, or unload_lora_weights to keep their effect")
        loaded = {name: adapter for name, adapter in state.loaded.items() if name not in names}
        active = tuple(name for name in state.active if name in loaded)
        self._use(loaded=loaded, active=tuple(loaded)[:1] if state.active and not active else active)

    def unload_lora_weights(self) -> None:
        state = self._adapters
        self._use(loaded={}, active=(), is_enabled=True, fused=(), permanent=state.permanent_and(state.fused))

    def fuse_lora(
        self,
        components: Sequence[str] | None = None,
        lora_scale: float = 1,
        *,
        adapter_names: Sequence[str] | None = None,
        **others: object,
    ) -> None:
        """Lets adapters outlast unload_lora_weights. As in PEFT, unfuse_lora does not undo `lora_scale`."""
        _refuse("fuse_lora", others)
        state = self._adapters
        chosen = state.active if adapter_names is None else state.names(adapter_names)
        names = [name for name in chosen if name not in state.fused]
        state.require_within(names, components)
        scaled = {name: replace(state.loaded[name], weight=lora_scale * state.loaded[name].weight) for name in names}
        self._use(loaded={**state.loaded, **scaled}, fused=(*state.fused, *names))

    def unfuse_lora(self, components: Sequence[str] | None = None) -> None:
        self._adapters.require_within(self._adapters.fused, components)
        self._use(fused=())

    def _adopt(self, flags: Sequence[tuple[str, str]]) -> None:
        """Makes an active adapter of each FILE[:STRENGTH] that the model was loaded with."""
        self._adapters = Adapters()
        for flag, word in flags:
            file, weight = (word, "1") if ":" not in word or Path(word).exists() else word.rsplit(":", 1)
            adapter = replace(self._tried(Adapter(flag, Path(file))), weight=float(weight))
            loaded = {**self._adapters.loaded, self._free_name(): adapter}
            self._use(loaded=loaded, active=tuple(loaded))

    def _free_name(self) -> str:
        taken = self._adapters.loaded
        return next(name for i in range(len(taken), 2 * len(taken) + 1) if (name := f"default_{i}") not in taken)

    def _tried(self, adapter: Adapter) -> Adapter:
        """Checks that an adapter fits the model, and returns it with the components that it changes."""
        adapter = replace(adapter, file=adapter.file.absolute())
        components = self._set_loras([adapter.as_flag()])
        self._use()
        return replace(adapter, components=tuple(components))

    def _use(self, **changes: Any) -> None:
        adapters = replace(self._adapters, **changes)
        self._set_loras(adapters.as_flags())
        self._adapters = adapters

    def _set_loras(self, flags: list[tuple[str, str]]) -> list[str]:
        with errors_in_keywords():
            return self._generator.set_loras(flags, Listener())


def _refuse(method: str, keywords: Mapping[str, object]) -> None:
    if given := [name for name, value in keywords.items() if value is not None and value is not False]:
        raise ValueError(f"{given[0]} is no keyword of upslope.Pipeline's {method}. {ACCELERATE}")
