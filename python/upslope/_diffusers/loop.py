"""What is known of the denoising loop that calls a transformer.

A timestep and position ids arrive as tensors on the device, and reading one makes the host wait for the pass before.
diffusers' own pipelines pass the step's entry of their schedule, and keep all but the latents and the prompts'
embeddings the same in every step. So their first pass is read and checked, and the later ones are not read. Any other
caller's arguments are read at every pass.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor

from upslope.standalone import Compare
from upslope.standalone._snapshot import Snapshot

T = TypeVar("T")
# Code of these packages may come between a pipeline and the transformer's forward, and changes no argument's values.
WRAPPERS = ("upslope.", "torch.", "accelerate.")


@dataclass
class Loop:
    schedule: list[float]
    # A loop of diffusers' own is known by its call of the pipeline, and by the tensor that it takes its timesteps from.
    frame: FrameType | None = None
    timesteps: Snapshot = field(default_factory=lambda: Snapshot(None))
    is_on_schedule: bool | None = None  # Its first pass tells whether it passes the schedule's timesteps.
    constants: dict[Any, Any] = field(default_factory=dict)


@dataclass
class Step:
    """One pass's place in a loop."""

    loop: Loop
    compare: Compare = Compare.VALUES
    index: int | None = None

    def once(self, name: str, x: Tensor, read: Callable[[Tensor], T]) -> T:
        if (name, x.shape) not in self.loop.constants:
            self.loop.constants[name, x.shape] = read(x)
        return self.loop.constants[name, x.shape]

    def timesteps(self, time: Tensor, to_timestep: Callable[[float], float]) -> list[float]:
        """Where `time` is an entry of the schedule that was rounded to its type, this returns that entry."""
        loop = self.loop
        expected = loop.schedule if self.index is None else loop.schedule[self.index : self.index + 1]
        if loop.is_on_schedule:
            return expected
        precision = torch.finfo(time.dtype).eps if time.is_floating_point() else 0
        found = []
        for given in map(to_timestep, time.flatten().tolist()):
            _, nearest = min(((abs(entry - given), entry) for entry in expected), default=(0, given))
            found.append(nearest if abs(nearest - given) <= precision * abs(given) + 1e-3 else given)
        if loop.is_on_schedule is None and self.index is not None:
            loop.is_on_schedule = set(found) == set(expected)
        return found


def _calling_frame() -> FrameType | None:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(WRAPPERS):
        frame = frame.f_back
    return frame


def find_step(module: torch.nn.Module, earlier: Loop | None, pipeline: Any) -> Step:
    """Finds the step that is calling `module`. Code outside a pipeline may be using the scheduler of `pipeline`."""
    frame = _calling_frame()
    names = frame.f_locals if frame else {}
    index, timesteps = names.get("i"), names.get("timesteps")
    has_callback = names.get("callback_on_step_end") is not None
    exposed = (names.get("callback_on_step_end_tensor_inputs") or []) if has_callback else []
    if (
        frame is not None
        and frame.f_globals.get("__name__", "").startswith("diffusers.pipelines.")
        and isinstance(index, int)
        and isinstance(timesteps, Tensor)
        and not module._forward_pre_hooks
        and all(name == "latents" or name.endswith("prompt_embeds") for name in exposed)
    ):
        compare = Compare.VERSIONS if has_callback or module._forward_hooks else Compare.ADDRESSES
        if earlier is None or earlier.frame is not frame or not earlier.timesteps.matches(timesteps, compare):
            earlier = Loop(timesteps.tolist(), frame, Snapshot(timesteps))
        return Step(earlier, compare, index)
    scheduler = getattr(names.get("self"), "scheduler", None) or getattr(pipeline, "scheduler", None)
    # Until set_timesteps() is called, a scheduler has all the timesteps of training.
    is_set = scheduler is not None and getattr(scheduler, "num_inference_steps", None) is not None
    return Step(Loop(torch.as_tensor(scheduler.timesteps).tolist() if is_set and scheduler else []))
