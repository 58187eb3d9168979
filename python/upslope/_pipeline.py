"""Generating video and pictures, as with diffusers' pipelines."""

import json
import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from upslope import _core
from upslope._calls import ACCELERATE, Listener, Progress, as_flags, errors_in_keywords
from upslope._ffmpeg import name_ffmpeg
from upslope._loras import LORA_FLAGS, LoraMixin
from upslope._noise import TorchNoise
from upslope._pictures import as_array, as_bytes, take_pictures

MOST_COPIES = 4096
TORCH_TYPES = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16"}
# The attributes that scripts assign on a diffusers pipeline, each with what to do here instead.
ASSIGNMENTS = {
    "scheduler": "Give sampler, flow_shift or timesteps to the call",
    "_interrupt": "Raise an exception in the callback to stop the job",
    "_guidance_scale": "Give guidance_scale to the call",
}


class Result:
    """The result of one call. `settings` is the job's record: its model and inputs, and the settings in force."""

    def __init__(self, jobs: Sequence[Any], output_type: str | None) -> None:
        """There is one job, or one for each prompt if their negative prompts differ."""
        self._jobs, self._output_type = jobs, output_type
        records = [json.loads(job.settings()) for job in jobs]
        self.settings: dict[str, Any] = records[0]
        if len(jobs) > 1:
            self.settings |= {name: [record[name] for record in records] for name in ("prompt", "negative_prompt")}

    @cached_property
    def _values(self) -> NDArray[np.float32]:
        return np.concatenate([job.values() for job in self._jobs]) if len(self._jobs) > 1 else self._jobs[0].values()

    @property
    def video(self) -> NDArray[np.float32]:
        """The video as [prompts, frames, height, width, 3], from 0 to 1. A picture has one frame.

        A model that makes alpha gives 4 channels.
        """
        if self._output_type == "latent":
            raise ValueError('this result has only latents, since output_type was "latent"')
        return self._values

    @property
    def latents(self) -> NDArray[np.float32]:
        if self._output_type != "latent":
            raise ValueError('this result has no latents. Give output_type="latent" for them')
        return self._values

    @property
    def frames(self) -> Any:
        """A clip for each prompt, in the form that `output_type` names, and by default as an array."""
        if self._output_type != "pil":
            return self._values
        return [_as_pictures(clip) for clip in self.video]

    @cached_property
    def images(self) -> Any:
        """Each prompt's first frame, in the form that `output_type` names, and by default as a PIL image."""
        if self._output_type in ("pil", None):
            return _as_pictures(self.video[:, 0])
        return self.latents if self._output_type == "latent" else self.video[:, 0]

    def save(self, path: str | os.PathLike[str], output_quality: int | None = None) -> list[Path]:
        """Writes what `--output` would: .mp4, .gif, .png, .jpg, .webp or .safetensors. Returns the files' names.

        A JPEG or WebP takes an `output_quality` from 0 to 100.
        """
        name_ffmpeg()
        path = Path(path)
        count = len(self._jobs)
        paths = (
            [path.with_stem(f"{path.stem}_{i:0{len(str(count - 1))}}") for i in range(count)] if count > 1 else [path]
        )
        with errors_in_keywords():
            return [
                file for job, each in zip(self._jobs, paths, strict=True) for file in job.save(each, output_quality)
            ]


class Pipeline(LoraMixin):
    """A model that stays loaded on one device. Other threads run while it works, and Ctrl-C stops it."""

    def __init__(self, flags: dict[str, object], progress: Progress | None = None) -> None:
        loras = as_flags({name: flags.pop(name, None) for name in LORA_FLAGS})
        self._load(flags, loras, progress)
        self._adopt(loras)

    def _load(self, flags: dict[str, object], loras: list[tuple[str, str]], progress: Progress | None = None) -> None:
        with errors_in_keywords():
            self._generator = _core.Generator(as_flags(flags) + loras, Listener(progress))
        self._flags = flags

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}. {ACCELERATE}")

    def __setattr__(self, name: str, value: object) -> None:
        if name in ASSIGNMENTS or (type(self) is Pipeline and name not in ("_generator", "_flags", "_adapters")):
            remedy = ASSIGNMENTS.get(name, "Give parts to from_pretrained, and settings to the call")
            raise AttributeError(f"setting {name} would have no effect on an upslope.Pipeline. {remedy}. {ACCELERATE}")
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
        return cls(flags | {"model": model, "device": device, "dtype": _dtype_among(dtype, torch_dtype)}, progress)

    @classmethod
    def from_single_file(cls, file: str | os.PathLike[str], **keywords: Any) -> "Pipeline":
        """Loads a transformer's or a whole model's file. What it and the keywords lack comes from the hub."""
        if not Path(file).is_file():
            raise ValueError(f"{file} is no file on this machine. For a folder or a hub's name, use from_pretrained")
        return cls.from_pretrained(file, **keywords)

    @classmethod
    def from_pipe(cls, *pipeline: object, **keywords: object) -> "Pipeline":
        raise TypeError(f"from_pipe is not needed, since a Pipeline takes every input of its model. {ACCELERATE}")

    def to(self, device: object = None, dtype: object = None) -> "Pipeline":
        """Loads the model again, with its adapters, unless it is already on that device and was loaded in that type."""
        if str(device) in TORCH_TYPES:
            device, dtype = None, _dtype_among(device, dtype)
        here = self._flags | {"device": self.device}
        there = here | {"dtype": _dtype_among(dtype) or here["dtype"]}
        if device is not None and self.device != f"{device}:0":
            there["device"] = str(device)
        if there != here:
            del self._generator  # The new one plans with the memory that is free.
            try:
                self._load(there, self._adapters.as_flags())
            except BaseException:
                self._load(here, self._adapters.as_flags())
                raise
        return self

    def set_progress_bar_config(self, *, disable: bool = False, **looks: object) -> None:
        if not disable:
            raise ValueError("a Pipeline draws no progress bar, so disable must be True. Give progress to the call")

    @property
    def device(self) -> str:
        return self._generator.device()

    def __call__(
        self,
        prompt: str | Sequence[str] = (),
        *,
        negative_prompt: str | Sequence[str] | None = None,
        num_images_per_prompt: int | None = None,
        num_videos_per_prompt: int | None = None,
        generator: Any = None,
        latents: Any = None,
        output_type: str | None = None,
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
        if output_type not in (None, "np", "pil", "latent"):
            raise ValueError(f'output_type is {output_type!r}, but must be "np", "pil" or "latent". {ACCELERATE}')
        if generator is not None and flags.get("seed") is not None:
            raise ValueError("give either a seed or a generator")
        prompts, negatives = _batch(prompt, negative_prompt, num_images_per_prompt, num_videos_per_prompt)
        noise = None if generator is None else TorchNoise(generator, len(prompts), latents is not None)
        if flags.get("seed") is None:
            flags["seed"] = noise.seed if noise else "random"
        pictures = take_pictures(flags)
        flags["output_type"] = "latent" if output_type == "latent" else None
        on_step = partial(callback_on_step_end, self) if callback_on_step_end else None
        first = None if latents is None else np.ascontiguousarray(as_array(latents), np.float32)
        if len(negatives) > 1 and first is not None and len(first) != len(prompts):
            raise ValueError(f"there are latents for {len(first)} results, but the call makes {len(prompts)}")

        # A job has one negative prompt. If there are several, each prompt is a job, with the draws it would have had.
        jobs = []
        for i, negative in enumerate(negatives):
            own = slice(i, i + 1) if len(negatives) > 1 else slice(None)
            listener = Listener(progress, on_step, noise and partial(noise, first_prompt=i))
            job = as_flags(flags | {"prompt": prompts[own], "negative_prompt": negative})
            with errors_in_keywords():
                jobs.append(self._generator.generate(job, listener, pictures, None if first is None else first[own]))
            if (seed := json.loads(jobs[-1].settings()).get("seed")) is not None:
                flags["seed"] = seed + 1
        return Result(jobs, output_type)


def _batch(
    prompt: str | Sequence[str], negative: str | Sequence[str] | None, images: int | None, videos: int | None
) -> tuple[list[str], list[str | None]]:
    """Returns each result's prompt, in diffusers' order, and their negative prompts, or only one if all are alike."""
    if images is not None and videos is not None:
        raise ValueError("num_images_per_prompt and num_videos_per_prompt are two names for one count. Give one")
    name, copies = ("num_images_per_prompt", images) if videos is None else ("num_videos_per_prompt", videos)
    if copies is not None and not (isinstance(copies, int | np.integer) and 1 <= copies <= MOST_COPIES):
        raise ValueError(f"{name} is {copies!r}, but must be a whole number from 1 to {MOST_COPIES}")
    prompts = [prompt] if isinstance(prompt, str) else list(prompt or ())
    negatives = [negative] if negative is None or isinstance(negative, str) else list(negative)
    if not (negative is None or isinstance(negative, str)) and (len(negatives) != len(prompts) or not negatives):
        raise ValueError(f"there are {len(negatives)} negative prompts for {len(prompts)} prompts. Give one for each")
    if wrong := [text for text in prompts + negatives if not isinstance(text, str | None)]:
        raise ValueError(f"a prompt is a {type(wrong[0]).__name__}, but must be a string")
    times = range(copies or 1)
    each: list[str | None] = [text for text in negatives for _ in times]
    return [text for text in prompts for _ in times], each if len(set(each)) > 1 else each[:1]


def _dtype_among(*given: object) -> str | None:
    types = {TORCH_TYPES.get(str(each), str(each)) for each in given if each is not None}
    if len(types) > 1:
        raise ValueError(f"dtype is {given[0]}, but torch_dtype is {given[1]}. Give one of them")
    return min(types, default=None)


def _as_pictures(frames: NDArray[np.float32]) -> list[Any]:
    from PIL import Image

    return [Image.fromarray(frame) for frame in as_bytes(frames)]
