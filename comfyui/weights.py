from typing import Any

import torch
from safetensors import safe_open

SUFFIXES = {".safetensors", ".sft", ".gguf"}


class WeightFile:
    """The little that ComfyUI must know of a file. Upslope reads the weights for itself."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._gguf: dict[str, Any] = {}
        if path.lower().endswith(".gguf"):
            self.shapes = self._open_gguf()
        else:
            with safe_open(path, "pt") as file:
                self.shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118

    def _open_gguf(self) -> dict[str, list[int]]:
        import gguf

        reader = gguf.GGUFReader(self.path)
        self._gguf = {tensor.name: tensor for tensor in reader.tensors}
        shapes = {}
        for name, tensor in self._gguf.items():
            # A converter that reshapes a tensor to fit the quantisation's blocks records its true shape.
            original = reader.get_field(f"comfy.gguf.orig_shape.{name}")
            shapes[name] = original.contents() if original else tensor.shape.tolist()[::-1]
        return shapes

    def values(self, name: str) -> torch.Tensor | None:
        """Returns a weight in fp32, or None if the file has it under another name, packed, or with several scales."""
        stored = min((key for key in self.shapes if f".{key}".endswith(f".{name}")), key=len, default=None)
        if stored is None:
            return None
        if self._gguf:
            import gguf

            tensor = self._gguf[stored]
            return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).float().reshape(self.shapes[stored])
        layer = stored.removesuffix("weight")
        with safe_open(self.path, "pt") as file:
            weight = file.get_tensor(stored)
            keys = (f"{layer}weight_scale", f"{layer}scale_weight")
            scale = next((file.get_tensor(key) for key in keys if key in self.shapes), torch.ones(1))
        return weight.float() * scale.item() if weight.is_floating_point() and scale.numel() == 1 else None
