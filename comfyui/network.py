"""ComfyUI's own model for a file, with a network that has no storage and calls Upslope.

The network keeps ComfyUI's names and shapes, so the LoRA loader and other nodes find all that they look for.
"""

import inspect
from pathlib import Path
from typing import Any, NoReturn

import comfy.model_detection
import comfy.ops
import comfy.supported_models
import torch

from upslope.standalone import Transformer

from .families import FAMILIES, predict, refusal
from .weights import WeightFile


class Operations(comfy.ops.disable_weight_init):
    Linear = torch.nn.Linear  # In some releases ComfyUI's own has no weight until it loads one.


def refuse_saving(*arguments: Any, **keywords: Any) -> NoReturn:
    raise refusal("a node that saves the model")


def detected_config(transformer: Transformer, file: WeightFile) -> Any:
    family, name = FAMILIES[transformer.family], Path(file.path).name
    wanted = getattr(comfy.supported_models, family.supported_model, None)
    if wanted is None:
        raise ValueError(f"{name} is {transformer.family}, which this ComfyUI does not know yet. Update ComfyUI")
    tensors = {key: torch.empty(shape, device="meta") for key, shape in file.shapes.items()}
    prefix = comfy.model_detection.unet_prefix_from_state_dict(tensors)
    tensors = {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)} or tensors
    config = comfy.model_detection.model_config_from_unet(tensors, "")
    if config is None and (renamed := comfy.model_detection.convert_diffusers_mmdit(tensors, "")):
        config = comfy.model_detection.model_config_from_unet(renamed, "")
    if not isinstance(config, wanted):
        raise ValueError(f"ComfyUI does not recognise {name} as {transformer.family}. Use a file packaged for ComfyUI")
    config.unet_config.update(family.sizes(transformer.config))
    return config


def on_upslope(network: type) -> type:
    """Subclasses a network. Where it has a `_forward`, its `forward` only runs other nodes' wrappers around that."""
    method = "_forward" if hasattr(network, "_forward") else "forward"
    signature = inspect.signature(getattr(network, method))

    @torch.compiler.disable
    def forward(self: Any, *arguments: Any, **keywords: Any) -> torch.Tensor:
        for name in sorted(vars(self).keys() & {"forward_orig", "forward_core_with_concat"}):
            raise refusal(f"a replacement of the network's {name}")
        bound = signature.bind(self, *arguments, **keywords)
        _, x, timestep, *others = bound.args
        named = dict(zip(list(signature.parameters)[3:], others, strict=False))
        return predict(self.upslope, x, timestep, **named, **bound.kwargs)

    return type(network.__name__, (network,), {method: forward})


def model_for(transformer: Transformer, file: WeightFile) -> Any:
    config = detected_config(transformer, file)
    config.set_inference_dtype(transformer.dtype, None)
    config.custom_operations = Operations
    model = config.get_model({}, "", device=torch.device("meta"))
    model.device = torch.device("cpu")
    model.state_dict_for_saving = refuse_saving
    network = model.diffusion_model
    network.__class__ = on_upslope(type(network))
    network.upslope, network.weight_file = transformer, file
    return model
