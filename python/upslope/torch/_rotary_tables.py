"""Whether a patched model's rotary tables repeat their first half, which is all that the fused rotation reads.

Looking would make the host wait for the device, so transformers' own embedding marks what it gives.
"""

from typing import Any

import torch
from torch import Tensor

from upslope.torch._hooks import must_be_called


def _version(table: Tensor) -> int:
    return 0 if table.is_inference() else table._version


def marking(own: Any) -> Any:
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        tables = own(self, *arguments, **options)
        if not torch.compiler.is_compiling() and not must_be_called(self):
            for table in tables:
                table.repeats_at_version = _version(table)
        return tables

    return forward


def repeat_their_halves(*tables: Tensor) -> bool:
    if not torch.compiler.is_compiling():
        return all(getattr(table, "repeats_at_version", None) == _version(table) for table in tables)
    # A graph's tensors carry no marks.
    first, second = torch.stack(tables).chunk(2, -1)
    torch._assert_async((first == second).all(), "patch: the rotary tables were customised. Do that before patching")
    return True
