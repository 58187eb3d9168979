"""Calls into the engine: keywords become its flags, and its messages name keywords again."""

import inspect
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

Progress = Callable[[str, float, int], object]
ACCELERATE = "For the rest of diffusers' interface, load its own pipeline and call upslope.accelerate(pipe)"
# These flags are only the command line's. Each has what to do here instead.
INSTEAD = {
    "steps": "Give num_inference_steps",
    "cfg": "Give guidance_scale, or true_cfg_scale on a model that has it",
    "output": "Call save(path) on the result",
    "output_quality": "Call save(path, output_quality=...) on the result",
    "prompt_file": "Give a list of prompts",
}
REWORDINGS = {
    "Give --prompt TEXT or --prompt_file FILE": "Give one, or a list of them",
    "--lora belongs to loading the model. Give it there": "lora belongs to loading the model. Use load_lora_weights",
    ", or in / for a folder": "",
    "`--device auto`": 'device="auto"',
    "the flag": "the keyword",
}


@dataclass
class Listener:
    on_progress: Progress | None = None
    on_step: Any = None
    noise: Any = None

    def progress(self, stage: str, done: float, total: int) -> None:
        if self.on_progress:
            self.on_progress(stage, done, total)

    def step(self, step: int, timestep: float) -> None:
        changes = self.on_step(step, timestep, {}) if self.on_step else None
        if isinstance(changes, Mapping) and changes:
            raise ValueError(
                f"callback_on_step_end returned {list(changes)}, but it cannot change a job's tensors. {ACCELERATE}"
            )

    def warning(self, message: str) -> None:
        own = itertools.takewhile(
            lambda caller: caller.frame.f_globals.get("__package__") == "upslope", inspect.stack(0)
        )
        warnings.warn(_in_keywords(message), stacklevel=len(list(own)) + 1)


def as_flags(keywords: Mapping[str, object]) -> list[tuple[str, str]]:
    return [
        (name, _as_text(name, value))
        for name, given in keywords.items()
        for value in (given if isinstance(given, list | tuple | np.ndarray) else [given])
        if value is not None
    ]


@contextmanager
def errors_in_keywords() -> Iterator[None]:
    """Rewords the engine's errors. One from a callback has come through more frames, and stays as it is."""
    try:
        yield
    except (ValueError, RuntimeError, MemoryError) as error:
        caller = error.__traceback__ and error.__traceback__.tb_next
        if caller and caller.tb_next is None:
            error.args = (_in_keywords(str(error)),)
        raise


def _as_text(name: str, value: object) -> str:
    if hasattr(value, "save_pretrained") or hasattr(value, "state_dict"):
        raise ValueError(f"{name} is a {type(value).__name__}, but upslope.Pipeline takes only files. {ACCELERATE}")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _in_keywords(message: str) -> str:
    if unknown := re.fullmatch(r"--(.*) is no setting of the library's\. Leave it out", message):
        return f"{unknown[1]} is no keyword of upslope.Pipeline. {INSTEAD.get(unknown[1], ACCELERATE)}"
    for words, keywords in REWORDINGS.items():
        message = message.replace(words, keywords)
    return re.sub(r"(?<![^\s(])--(?=[a-z])", "", message)
