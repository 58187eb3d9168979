"""A ComfyUI node pack, whose loader gives a MODEL that runs on Upslope. docs/comfyui.md is its manual."""

from typing import Any

import comfy.model_management
import folder_paths
import torch

from upslope.standalone import Transformer

from .network import model_for
from .patcher import UpslopePatcher
from .weights import SUFFIXES, WeightFile

# ComfyUI's own list of these folders leaves out GGUF files.
FOLDERS = "upslope_diffusion_models"
folder_paths.folder_names_and_paths[FOLDERS] = (folder_paths.get_folder_paths("diffusion_models"), SUFFIXES)

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def cards() -> list[str]:
    kind = comfy.model_management.get_torch_device().type
    return [f"{kind}:{i}" for i in range(getattr(torch, kind).device_count())] if kind in ("cuda", "npu") else []


def default_dtype(device: torch.device) -> torch.dtype:
    """Follows ComfyUI's flags, such as --fp32-unet. Those for fp8 say only how it stores its own weights."""
    dtype = comfy.model_management.unet_dtype(device, supported_dtypes=[torch.bfloat16, torch.float32])
    return dtype if dtype in DTYPES.values() else torch.bfloat16


class UpslopeLoader:
    CATEGORY = "loaders"
    DESCRIPTION = "Loads a diffusion model that runs on Upslope. Use it in place of Load Diffusion Model."
    FUNCTION = "load"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        def choice(values: list[str], tooltip: str) -> tuple[list[str], dict[str, str]]:
            return values, {"tooltip": tooltip}

        return {
            "required": {
                "unet_name": choice(folder_paths.get_filename_list(FOLDERS), "A file in models/diffusion_models."),
                "device": choice(["default", *cards(), "cpu"], "The default is ComfyUI's own device."),
                "dtype": choice(["default", *DTYPES], "The type to compute in. The default is bf16 on a card."),
                "quantize": choice(["default", "fp8", "int8"], "Computes in 8 bits. By default the preset decides."),
                "preset": choice(["exact", "fast", "fastest"], "Trades accuracy for time."),
            }
        }

    def load(self, unet_name: str, device: str, dtype: str, quantize: str, preset: str) -> tuple[UpslopePatcher]:
        path = folder_paths.get_full_path_or_raise(FOLDERS, unet_name)
        place = comfy.model_management.get_torch_device() if device == "default" else torch.device(device)
        transformer = Transformer.from_file(
            path,
            dtype=default_dtype(place) if dtype == "default" else DTYPES[dtype],
            quantize=None if quantize == "default" else quantize,
            preset=preset,
        )
        model = model_for(transformer, WeightFile(path))
        return (UpslopePatcher(model, place, torch.device("cpu"), transformer.planned_bytes),)


NODE_CLASS_MAPPINGS = {"UpslopeLoader": UpslopeLoader}
NODE_DISPLAY_NAME_MAPPINGS = {"UpslopeLoader": "Load Diffusion Model (Upslope)"}
