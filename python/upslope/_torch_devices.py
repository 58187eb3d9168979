"""What a call needs to know of one of PyTorch's cards."""

from collections.abc import Callable
from functools import partial

import torch


def enter(device: torch.device) -> tuple[int, Callable[[], None] | None]:
    """The handle of this thread's stream, and what makes its current device so again afterwards."""
    library = getattr(torch, device.type)
    if device.type == "npu":  # whose platform leaves the thread's device as it found it
        return library.current_stream(device).npu_stream, None  # which first launches what torch_npu has queued
    stream = torch._C._cuda_getCurrentRawStream(device.index)  # a Stream object costs more than a small op
    current = library.current_device()
    return stream, None if current == device.index else partial(library.set_device, current)
