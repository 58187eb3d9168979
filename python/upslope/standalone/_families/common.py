"""What the families share: packed latents, position ids and masks."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Grid = tuple[int, int]  # A picture's rows and columns of tokens.
Bound = tuple[dict[str, Tensor], dict[str, Any]]


class Call(Protocol):
    """One call of a transformer's `forward` in diffusers."""

    patch: int

    def once(self, name: str, x: Tensor, read: Callable[[Tensor], T]) -> T:
        """Returns `read(x)`, for something that diffusers' own pipelines keep the same in all steps."""

    def predict(
        self, latents: Tensor, time: Tensor, to_timestep: Callable[[float], float], **conditioning: Any
    ) -> Tensor:
        """Returns the velocity. `to_timestep` converts a value of `time` to the scale from 1000 to 0."""


def from_sigma(sigma: float) -> float:
    return 1000 * sigma


def with_frames(latents: Tensor) -> Tensor:
    return latents.unsqueeze(2) if latents.ndim == 4 else latents


def numbered(key: str, pictures: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"{key}_{i}": with_frames(picture) for i, picture in enumerate(pictures)}


def unpack(tokens: Tensor, grids: Sequence[Grid], patch: int) -> list[Tensor]:
    """Splits [batch, tokens, channels * patch * patch] into pictures [batch, channels, height, width]."""
    pictures = []
    for grid, own in zip(grids, tokens.split([rows * columns for rows, columns in grids], 1), strict=True):
        patches = own.unflatten(2, (-1, patch, patch)).unflatten(1, grid)
        pictures.append(patches.permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3))
    return pictures


def predict_packed(
    call: Call, tokens: Tensor, grids: Sequence[Grid], sigma: Tensor, is_last: bool = False, **conditioning: Any
) -> Tensor:
    """Returns the velocity of the noisy picture's tokens, which are the first or the last. The rest are references."""
    if tokens.shape[1] != sum(rows * columns for rows, columns in grids):
        raise ValueError(f"hidden_states has {tokens.shape[1]} tokens, but its positions describe the grids {grids}")
    grid, others = (grids[-1], grids[:-1]) if is_last else (grids[0], grids[1:])
    count = grid[0] * grid[1]
    noisy, clean = (tokens[:, -count:], tokens[:, :-count]) if is_last else (tokens[:, :count], tokens[:, count:])
    if others:
        conditioning["references"] = call.once("references", clean, lambda x: unpack(x, others, call.patch))
    velocity = call.predict(unpack(noisy, [grid], call.patch)[0], sigma, from_sigma, **conditioning)
    patches = velocity.unflatten(3, (-1, call.patch)).unflatten(2, (-1, call.patch))
    return patches.permute(0, 2, 4, 1, 3, 5).flatten(3, 5).flatten(1, 2)


def first_row(ids: Tensor) -> Tensor:
    """diffusers takes a whole batch's positions from its first row."""
    return ids[0] if ids.ndim == 3 else ids


def require_ids(name: str, ids: Tensor, wanted: Tensor) -> None:
    if not torch.equal(ids.cpu(), wanted.to(ids.dtype)):
        raise ValueError(f"{name} are not the positions that the model's own pipelines give. Upslope takes no others")


def grids_of(name: str, ids: Tensor, spacing: int) -> list[Grid]:
    """Reads ids [tokens, axes]: the picture's number times `spacing`, the row, the column, and 0 on any other axis."""
    ids = ids.cpu()
    grids: list[Grid] = []
    wanted = [torch.zeros(0, 3, dtype=torch.int64)]
    while True:
        own = ids[ids[:, 0] == spacing * len(grids)]
        columns = int((own[:, 1] == 0).sum())
        if columns == 0:
            break
        rows = len(own) // columns
        place = torch.tensor([spacing * len(grids)])
        wanted.append(torch.cartesian_prod(place, torch.arange(rows), torch.arange(columns)))
        grids.append((rows, columns))
    require_ids(name, ids, torch.nn.functional.pad(torch.cat(wanted), (0, ids.shape[1] - 3)))
    return grids


def grids_in(img_shapes: Any) -> list[Grid]:
    """Reads the frames, rows and columns of a picture, or of several, or of those of each row of a batch."""
    if isinstance(img_shapes, list) and any(shapes != img_shapes[0] for shapes in img_shapes):
        raise ValueError("img_shapes differs among the rows of a batch. Give pictures of the same sizes")
    shapes = img_shapes[0] if isinstance(img_shapes, list) else img_shapes
    shapes = shapes if isinstance(shapes, list) else [shapes]
    if any(frames != 1 for frames, _, _ in shapes):
        raise ValueError(f"img_shapes has {shapes}, but Upslope takes only one frame of each picture")
    return [(rows, columns) for _, rows, columns in shapes]


def kept_tokens(text: Tensor, text_mask: Tensor) -> Tensor:
    """Returns a row's mask as bool [tokens] on the host."""
    kept = text_mask[0].cpu() != 0
    if kept.shape != text.shape[1:2] or not kept.any():
        raise ValueError(f"the text's mask must have the text's {text.shape[1]} tokens, and keep at least one")
    return kept


def without_padding(text: Tensor, text_mask: Tensor | None) -> Tensor:
    """Cuts off a row's masked tokens, for a model whose text has positions."""
    if text_mask is None:
        return text
    kept = kept_tokens(text, text_mask)
    length = int(kept.sum())
    if not kept[:length].all():
        raise ValueError("the text's mask has a gap or is padded on the left. Upslope takes padding only at the end")
    return text[:, :length]
