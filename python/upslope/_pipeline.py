"""Generating video and pictures, as with diffusers' pipelines."""

import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from upslope import _core
from upslope._ffmpeg import name_ffmpeg
from upslope._noise import TorchNoise
from upslope._pictures import as_array, as_bytes, take_pictures

Progress = Callable[[str, float, int], object]
TORCH_TYPES = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16"}
# The attributes that scripts assign on a diffusers pipeline, each with what to do here instead.
ASSIGNMENTS = {
    "scheduler": "Give sampler, flow_shift or timesteps to the call",
    "_interrupt": "Raise an exception in the callback to stop the job",
    "_guidance_scale": "Give guidance_scale to the call",
}


class Result:
    """The result of one call. `settings` is the job's record: its model and inputs, and the settings in force."""

    def __init__(self, made: Any, output_type: str) -> None:
        self._made, self._output_type = made, output_type
        self.settings: dict[str, Any] = json.loads(made.settings())

    @property
    def video(self) -> NDArray[np.float32]:
        """The video as [prompts, frames, height, width, 3], from 0 to 1. A picture has one frame.

        A model that makes alpha gives 4 channels.
        """
        if self._output_type == "latent":
            raise ValueError('this result has only latents, since output_type was "latent"')
        return self._made.values()

    @property
    def latents(self) -> NDArray[np.float32]:
        if self._output_type != "latent":
            raise ValueError('this result has no latents. Give output_type="latent" for them')
        return self._made.values()

    @property
    def frames(self) -> Any:
        """A clip for each prompt, in the form that `output_type` names."""
        if self._output_type != "pil":
            return self._made.values()
        from PIL import Image

        return [[Image.fromarray(frame) for frame in clip] for clip in as_bytes(self.video)]

    @property
    def images(self) -> Any:
        """Each prompt's first frame, in the form that `output_type` names."""
        if self._output_type == "pil":
            return [clip[0] for clip in self.frames]
        return self.latents if self._output_type == "latent" else self.video[:, 0]

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Writes what `--output` would: .mp4, .gif, .png, .jpg, .webp or .safetensors. Returns the files' names."""
        name_ffmpeg()
        return self._made.save(path)


class Pipeline:
    """A model that stays loaded on one device. Other threads run while it works, and Ctrl-C stops it."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def __setattr__(self, name: str, value: object) -> None:
        if name in ASSIGNMENTS or (type(self) is Pipeline and name != "_generator"):
            remedy = ASSIGNMENTS.get(name, "Give parts to from_pretrained, and settings to the call")
            raise AttributeError(f"setting {name} would have no effect on an upslope.Pipeline. {remedy}")
        super().__setattr__(name, value)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str] | None = None,
        *,
        device: object = "auto",
        dtype: object = None,
        torch_dtype: object = None,
        progress: Progress | None = None,
        **flags: object,
    ) -> "Pipeline":
        """Loads a folder, a hub's model, or the bundled one. `flags` are the program's, such as `lora` and `vae`."""
        types = {TORCH_TYPES.get(str(each), each) for each in (dtype, torch_dtype) if each is not None}
        if len(types) > 1:
            raise ValueError(f"dtype is {dtype}, but torch_dtype is {torch_dtype}. Give one of them")
        flags |= {"model": model, "device": device, "dtype": list(types)}
        return cls(_core.Generator(_as_flags(flags), _Listener(progress)))

    @property
    def device(self) -> str:
        return self._generator.device()

    def __call__(
        self,
        prompt: str | Sequence[str],
        *,
        generator: Any = None,
        latents: Any = None,
        output_type: str = "np",
        progress: Progress | None = None,
        callback_on_step_end: Callable[["Pipeline", int, float, dict[str, Any]], object] | None = None,
        **flags: object,
    ) -> Result:
        """`flags` are those of `upslope generate`, such as `num_inference_steps`, `seed` and `preset`.

        A picture, such as `image` or `mask`, is a path, a PIL image, or an array [height, width, 3] of bytes or from 0
        to 1. A clip, such as `video`, is a path or a list of pictures. The noise comes from `seed`, from a
        `torch.Generator` or a list of them, or else from a fresh seed, which the result reports. `latents` are what
        denoising starts from. `progress` gets the stage, how much of it is done, and its total.
        """
        if output_type not in ("np", "pil", "latent"):
            raise ValueError(f'output_type is {output_type!r}, but must be "np", "pil" or "latent"')
        if generator is not None and flags.get("seed") is not None:
            raise ValueError("give either a seed or a generator")
        prompts = 1 if isinstance(prompt, str) else len(prompt)
        noise = None if generator is None else TorchNoise(generator, prompts, latents is not None)
        if flags.get("seed") is None:
            flags["seed"] = noise.seed if noise else "random"
        pictures = take_pictures(flags)
        flags |= {"prompt": prompt, "output_type": "latent" if output_type == "latent" else None}
        listener = _Listener(progress, partial(callback_on_step_end, self) if callback_on_step_end else None, noise)
        first = None if latents is None else np.ascontiguousarray(as_array(latents), np.float32)
        return Result(self._generator.generate(_as_flags(flags), listener, pictures, first), output_type)


@dataclass
class _Listener:
    on_progress: Progress | None
    on_step: Any = None
    noise: TorchNoise | None = None

    def progress(self, stage: str, done: float, total: int) -> None:
        if self.on_progress:
            self.on_progress(stage, done, total)

    def step(self, step: int, timestep: float) -> None:
        changes = self.on_step(step, timestep, {}) if self.on_step else None
        if isinstance(changes, Mapping) and changes:
            raise ValueError(f"callback_on_step_end returned {list(changes)}, but it cannot change a job's tensors")

    def warning(self, message: str) -> None:
        warnings.warn(message, stacklevel=3)


def _as_flags(flags: Mapping[str, object]) -> list[tuple[str, str]]:
    return [
        (name, str(value).lower() if isinstance(value, bool) else str(value))
        for name, given in flags.items()
        for value in (given if isinstance(given, list | tuple | np.ndarray) else [given])
        if value is not None
    ]
