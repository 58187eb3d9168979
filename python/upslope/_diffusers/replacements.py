"""Upslope's transformer and decoder, in the place of a diffusers module's own computation.

The module keeps its class, since from_pipe() and save_pretrained() go by that. Only methods of the instance change.
"""

import functools
import inspect
import json
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import ModelMixin
from diffusers.models.autoencoders.vae import DecoderOutput
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor

from upslope import _core
from upslope._diffusers.checks import is_own_forward, require_unchanged
from upslope._diffusers.loop import Loop, Step, find_step
from upslope._diffusers.weights import HostWeights, Weights
from upslope.standalone import Compare, Decoder, Transformer
from upslope.standalone._families import FAMILIES
from upslope.standalone._memory import empty_cache

VAE_PROCESSORS = {"AttnProcessor", "AttnProcessor2_0"}
_signature = functools.cache(inspect.signature)
uncompiled = functools.partial(
    torch.compiler.disable, reason="upslope.accelerate() has replaced this model, which needs no torch.compile"
)


class Replacement(ABC):
    """Opens Upslope's model from a module's weights, and opens it again whenever they have changed."""

    def __init__(self, name: str, module: Any) -> None:
        if not isinstance(module, ModelMixin):
            raise ValueError(f"{name} is a {type(module).__name__}, but accelerate() takes only diffusers' models")
        self._name, self._module = name, module
        self.model: Any = None
        self._fingerprint: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        """A deep copy of the module opens a model of its own."""
        return vars(self) | {"model": None, "_fingerprint": [], "_loop": None}

    @abstractmethod
    def install(self) -> None: ...

    @abstractmethod
    def _checked_weights(self) -> Weights: ...

    @abstractmethod
    def _open(self, tensors: dict[str, Tensor]) -> Any: ...

    @property
    def _config(self) -> dict[str, Any]:
        return json.loads(self._module.to_json_string())

    def check(self) -> None:
        """Raises whatever the first pass would about the module. It reads no weight, so blank ones take their place."""
        tensors = self._checked_weights().tensors
        self._open(
            {name: x if x.is_cpu or x.is_meta else torch.empty_like(x, device="cpu") for name, x in tensors.items()}
        )

    def _follow(self, weights: Weights) -> bool:
        """Returns whether the model is a new one."""
        fingerprint = weights.fingerprint()
        if fingerprint == self._fingerprint:
            return False
        if self.model is not None:
            self.model.unload()
        self.model = self._open(weights.tensors)
        self._fingerprint = fingerprint
        return True

    def _on_move(self, device: torch.device) -> None:
        if self.model is not None and self.model.device != device:
            self.model.unload()

    def _move_to_host(self, parts: list[Any]) -> None:
        for part in parts:
            HostWeights(self._module, part, self._on_move)
        empty_cache(self._module.device)


@dataclass
class Call:
    model: Transformer
    step: Step
    patch: int

    def once(self, name: str, x: Tensor, read: Callable[[Tensor], Any]) -> Any:
        return self.step.once(name, x, read)

    def predict(
        self, latents: Tensor, time: Tensor, to_timestep: Callable[[float], float], **conditioning: Any
    ) -> Tensor:
        step = self.step
        timesteps = step.timesteps(time, to_timestep)
        return self.model(latents, timesteps, schedule=step.loop.schedule, compare=step.compare, **conditioning)


class TransformerReplacement(Replacement):
    def __init__(self, name: str, module: Any, pipeline: Any, options: dict[str, Any]) -> None:
        super().__init__(name, module)
        self._pipeline, self._options = weakref.ref(pipeline), options
        self._family_name = _core.StoredTransformer.of(module.to_json_string(), {}).family
        self._loop: Loop | None = None
        self._lora_fingerprint: list[Any] = []
        # enable_model_cpu_offload() wraps the forward, and keeps the one that it calls under another name.
        self._slot = "_old_forward" if "_hf_hook" in vars(module) else "forward"

    def check(self) -> None:
        super().check()
        forward = getattr(self._module, self._slot)
        if not is_own_forward(self._module, forward) and not isinstance(
            getattr(forward, "__self__", None), Replacement
        ):
            raise ValueError(f"Upslope cannot run this model: {self._name} has a replaced forward")

    def _checked_weights(self) -> Weights:
        require_unchanged(self._name, self._module, self._family.PROCESSORS, is_called=True)
        return Weights({"": self._module})

    def _open(self, tensors: dict[str, Tensor]) -> Any:
        return Transformer.from_tensors(self._config, tensors, dtype=self._module.dtype, **self._options)

    @property
    def _family(self) -> Any:
        return FAMILIES[self._family_name]

    def _refresh(self, lora_scale: float) -> None:
        """Checks the module, and takes on any change to its weights or adapters."""
        weights = self._checked_weights()
        if self._follow(weights):
            self._lora_fingerprint = []
        if (fingerprint := weights.lora_fingerprint(lora_scale)) != self._lora_fingerprint:
            self.model.set_loras(weights.loras(lora_scale))
            self._lora_fingerprint = fingerprint

    def install(self) -> None:
        self._move_to_host([self._module])
        vars(self._module).update({self._slot: self.forward, "_reset_stateful_cache": self.finish})

    def finish(self, recurse: bool = True) -> None:
        """A pipeline calls this at its end."""
        self._loop = None
        if self.model is not None:
            self.model.forget()

    @uncompiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        signature = _signature(type(module).forward)
        given = signature.bind(module, *args, **kwargs).arguments
        del given["self"]
        return_dict = given.pop("return_dict", True)
        extras = {**(given.pop("attention_kwargs", None) or {}), **(given.pop("joint_attention_kwargs", None) or {})}
        lora_scale = extras.pop("scale", 1.0)

        step = find_step(module, self._loop, self._pipeline())
        if step.loop is not self._loop and (step.index is not None or self._loop is not None):
            self.finish()
        # Nothing can change the module within a loop that runs no code of the user's.
        if step.loop is not self._loop or step.compare is not Compare.ADDRESSES:
            self._refresh(lora_scale)
        self._loop = None if step.index is None else step.loop

        family = self._family
        honoured = _signature(family.forward).parameters
        for name in given.keys() - honoured.keys():
            value, default = given.pop(name), signature.parameters[name].default
            if value is not default and not (isinstance(value, int | float) and value == default):
                extras[name] = value
        if extras:
            raise ValueError(
                f"Upslope's {family.NAME} transformer cannot honour {', '.join(sorted(extras))}. Use a pipeline that "
                "is not accelerated for this"
            )
        if self.model.device is None:
            self.model.load(module.device)
        sample = family.forward(Call(self.model, step, self.model.patch), **given)
        return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)


class DecoderReplacement(Replacement):
    def _parts(self) -> dict[str, Any]:
        parts = {name: getattr(self._module, name, None) for name in ("post_quant_conv", "decoder")}
        return {name: part for name, part in parts.items() if part is not None}

    def _open(self, tensors: dict[str, Tensor]) -> Any:
        try:
            return Decoder(self._config, tensors, self._module.dtype)
        except ValueError as error:
            raise ValueError(f"{error}. Give accelerate() vae=False to keep diffusers' decoder") from None

    def _checked_weights(self) -> Weights:
        for name, part in self._parts().items():
            require_unchanged(f"{self._name}.{name}", part, VAE_PROCESSORS, is_called=False)
        weights = Weights({f"{name}.": part for name, part in self._parts().items()})
        if weights.adapted:
            raise ValueError(f"Upslope cannot run this model: {self._name} has an adapter. Call its fuse_lora()")
        return weights

    def install(self) -> None:
        self._move_to_host(list(self._parts().values()))
        # decode() itself stays, for its slicing and its offloading hook. Tiling is a branch of the method it calls.
        vars(self._module)["_decode"] = self.decode

    @uncompiled
    def decode(self, z: Tensor, return_dict: bool = True) -> Any:
        self._follow(self._checked_weights())
        sample = self.model(z)
        return DecoderOutput(sample=sample) if return_dict else (sample,)
