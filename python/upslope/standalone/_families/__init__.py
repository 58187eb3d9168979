"""Each family's conditioning, in a module of its own that has:

- `NAME`, as the C++ registry has it.
- `bind(model, text, ...)`, which turns one row's conditioning into the tensors and settings that the C++ family reads.
- `forward(call, ...)`, which turns the arguments of diffusers' `forward` into that conditioning. It names those that it
  honours, and any other is refused unless it has its default.
- `PROCESSORS`, the names of the attention processors that diffusers' model starts with.
"""

from typing import Any

from upslope.standalone._families import flux, klein, krea2, qwen_image, qwen_image21, sd3, wan, z_image

FAMILIES: dict[str, Any] = {
    family.NAME: family for family in (wan, flux, klein, sd3, z_image, qwen_image, qwen_image21, krea2)
}
