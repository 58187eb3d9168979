"""Nodes that test_comfyui.py adds to ComfyUI. They stand in for encoders and real files, and report on Upslope."""

import json
from types import SimpleNamespace
from unittest import mock

import comfy.controlnet
import comfy.ldm.flux.model
import comfy.model_detection
import comfy.model_management
import comfy.supported_models
import folder_paths
import nodes
import torch
from aiohttp import web
from safetensors.torch import save_file
from server import PromptServer

import upslope
from upslope.standalone import Transformer

NODE_CLASS_MAPPINGS = {}
seen = {"binds": 0}


def node(*outputs, **inputs):
    """Makes a node of a function. Its keyword arguments are the `inputs`, and those in the JSON text `spec`."""

    def register(function):
        def run(self, spec, **given):
            return (function(**given, **json.loads(spec)),) if outputs else function(**json.loads(spec)) or ()

        types = {"required": {name: (kind,) for name, kind in (inputs | {"spec": "STRING"}).items()}}
        members = {"RETURN_TYPES": outputs, "OUTPUT_NODE": not outputs, "FUNCTION": "run", "run": run}
        NODE_CLASS_MAPPINGS[function.__name__] = type("Node", (), members | {"INPUT_TYPES": lambda: types})

    return register


@node()
def write_checkpoint(name, config):
    """Writes ComfyUI's own network with random weights. They repeat at a prime length, which is quick to draw."""
    if "txt_ids_dims" not in comfy.ldm.flux.model.FluxParams.__annotations__:  # Later releases require this key.
        config.pop("txt_ids_dims", None)
    detected = comfy.model_detection.model_config_from_unet_config(config)
    detected.set_inference_dtype(torch.float32, None)
    network = detected.get_model({}, device=torch.device("meta")).diffusion_model
    random, weights = torch.Generator().manual_seed(0), {}
    for key, x in network.state_dict().items():
        values = torch.randn(min(x.numel(), 1000003), generator=random)
        is_gain = x.ndim == 1 and not key.endswith("bias")
        values = values / x[0].numel() ** 0.5 if x.ndim > 1 and len(x) > 1 else values / 10 + is_gain
        weights[key] = values.bfloat16().repeat(-(-x.numel() // len(values)))[: x.numel()].view(x.shape)
    save_file(weights, f"{folder_paths.models_dir}/diffusion_models/{name}")


@node("MODEL")
def narrow_loader(name, sizes):
    """ComfyUI's own loader, told the sizes that its detection would assume to be a published model's."""

    def detect(*arguments, own=comfy.model_detection.detect_unet_config, **keywords):
        config = own(*arguments, **keywords)
        return config and config | sizes

    with mock.patch.object(comfy.model_detection, "detect_unet_config", detect):
        return nodes.UNETLoader().load_unet(name, "default")[0]


@node("CONDITIONING")
def random_conditioning(seed, text, **more):
    """Each {"shape": ...} becomes a random tensor."""
    random = torch.Generator().manual_seed(seed)

    def drawn(value):
        if isinstance(value, dict):
            return torch.randn(value["shape"], generator=random)
        return [drawn(item) for item in value] if isinstance(value, list) else value

    context, more = drawn(text), {name: drawn(value) for name, value in more.items()}
    context[:, -2:] = 0  # Wan's text is padded with zeros.
    if "clip_vision_output" in more:
        more["clip_vision_output"] = SimpleNamespace(penultimate_hidden_states=more["clip_vision_output"])
    return [[context, more]]


@node("LATENT")
def random_latent(shape, kept_frames=0):
    latent = {"samples": torch.randn(shape, generator=torch.Generator().manual_seed(0))}
    if kept_frames:
        latent["noise_mask"] = torch.ones(shape[0], 1, *shape[2:])
        latent["noise_mask"][:, :, :kept_frames] = 0
    return latent


@node("CONTROL_NET")
def constant_controlnet():
    class Constant(comfy.controlnet.ControlBase):
        def copy(self):
            return Constant()

        def get_control(self, *arguments):
            return {"input": [torch.ones(1)]}

    return Constant()


@node()
def set_machine(device="cpu", room=0, turn=0):
    """Computes on `device`, and has the memory manager offer a model only `room` bytes, as on a small card.

    `turn` differs each time, so that ComfyUI does not skip the node as cached.
    """
    mock.patch.stopall()
    upslope.compute_on(device)
    seen["binds"] = 0

    def counted(*arguments, bind=Transformer._bind):
        seen["binds"] += 1
        return bind(*arguments)

    def load(self, offered, load=comfy.model_management.LoadedModel.model_load, **keywords):
        return load(self, room and room - self.model_loaded_memory(), **keywords)

    mock.patch.object(Transformer, "_bind", counted).start()
    mock.patch.object(comfy.model_management.LoadedModel, "model_load", load).start()


@PromptServer.instance.routes.get("/upslope_supported_models")
async def supported_models(request):
    return web.json_response([model.__name__ for model in comfy.supported_models.models])


@PromptServer.instance.routes.get("/upslope_state/{device}")
async def state(request):
    models = [patcher for patcher in comfy.model_management.loaded_models() if hasattr(patcher, "transformer")]
    found = seen | {"pool": upslope._core.pool_bytes(request.match_info["device"]), "models": len(models)}
    for patcher in models[:1]:
        transformer = patcher.transformer
        found |= {"size": patcher.model_size(), "loaded": patcher.loaded_size(), "bytes": transformer.loaded_bytes}
        found |= {"passes": transformer.computed_passes, "bindings": len(transformer._bindings)}
    return web.json_response(found)


@node()
def make_room():
    """Has the memory manager free a little more than is free, as before it loads another model."""
    place = comfy.model_management.get_torch_device()
    with mock.patch.object(comfy.model_management, "get_free_memory", lambda *a, **k: (0, 0) if k else 0):
        comfy.model_management.free_memory(1, place)


@node()
def do_nothing():
    pass
