"""Diffusion transformers, training layers and mixtures of experts, on CPUs, NVIDIA GPUs and Ascend NPUs.

Nothing here needs PyTorch. Its modules and optimisers are in `upslope.torch`.
"""

from upslope._accelerate import accelerate
from upslope._core import Group
from upslope._core import version as __version__
from upslope._devices import compute_on
from upslope._experts import dispatch_ffn_combine, format_cast
from upslope._groups import world
from upslope._pipeline import Pipeline, Result

__all__ = [
    "Group",
    "Pipeline",
    "Result",
    "__version__",
    "accelerate",
    "compute_on",
    "dispatch_ffn_combine",
    "format_cast",
    "world",
]
