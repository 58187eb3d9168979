from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from upslope import _core
from upslope.standalone import _memory


class Decoder:
    """A VAE's `decode`, from its config and its decoder's weights as diffusers names them."""

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, torch.Tensor], dtype: torch.dtype) -> None:
        self._config, self._weights, self._dtype = _memory.as_json(config), _memory.all_stored(weights), dtype
        _core.RawDecoder.check(self._config, self._weights)
        self._loaded: Any = None
        self.device: torch.device | None = None  # This is None while the weights are on no device.

    def unload(self) -> None:
        with _memory.turn_on(self.device):
            self._loaded = self.device = None

    def __call__(self, latents: torch.Tensor) -> torch.Tensor:
        """Decodes [batch, channels, height, width], or latents with frames, to pixels from -1 to 1."""
        clips = latents.detach().unsqueeze(2) if latents.ndim == 4 else latents.detach()
        with _memory.turn_on(self.device):
            if self.device != latents.device:
                self.unload()
                like = _memory.example(latents.device, self._dtype)
                load = partial(_core.RawDecoder.load, self._config, self._weights, like)
                self._loaded, self.device = _memory.with_room(like.device, load), like.device
                _memory.loaded_models.add(self)
            pixels = clips.new_empty(self._loaded.pixel_shape(clips.shape))
            for row in range(len(clips)):
                self._decode(clips[row : row + 1], pixels[row : row + 1])
        return _memory.without_gradient(pixels.squeeze(2) if latents.ndim == 4 else pixels)

    def _decode(self, clip: torch.Tensor, pixels: torch.Tensor) -> None:
        """Works in twice as many strips of rows each time that the device is too small."""
        strips = 1
        while True:
            try:
                return _memory.with_room(clip.device, partial(self._loaded.decode, clip, strips, pixels))
            except MemoryError:
                strips *= 2
                if strips > clip.shape[3]:
                    raise
