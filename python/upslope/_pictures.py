"""Converts PIL images and arrays to eight-bit RGB or RGBA."""

import os
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from upslope import _core

DIFFUSERS_NAMES = {"mask_image": "mask", "reference_images": "reference_image"}


def as_array(values: Any) -> NDArray[Any]:
    """Converts an array, or a PyTorch tensor of any type and on any device."""
    if hasattr(values, "detach"):
        values = (values.float() if values.is_floating_point() else values).detach().cpu()
    return np.asarray(values)


def as_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    scaled = values.clip(0, 1)
    scaled *= 255
    return np.rint(scaled, out=scaled).astype(np.uint8)


def take_pictures(flags: dict[str, object]) -> list[tuple[str, NDArray[np.uint8]]]:
    """Removes the pictures that are given in memory from `flags`, and returns each with its input's name."""
    for theirs, name in DIFFUSERS_NAMES.items():
        if (given := flags.pop(theirs, None)) is not None:
            if flags.get(name) is not None:
                raise ValueError(f"{theirs} and {name} are two names for one input. Give one of them")
            flags[name] = given
    pictures = []
    for name in _core.input_names():
        given = flags.get(name)
        # A nested list of numbers is one picture.
        is_several = isinstance(given, list | tuple) and not any(isinstance(each, list | tuple) for each in given)
        values = list(given) if isinstance(given, list | tuple) and is_several else [given]
        if getattr(given, "ndim", 0) == 4:  # This is a batch of pictures, or a clip's frames.
            values = list(cast(Iterable[object], given))
        in_memory = [each for each in values if not (each is None or isinstance(each, str | os.PathLike))]
        pictures += [(name, _as_pixels(name, each)) for each in in_memory]
        flags[name] = [each for each in values if isinstance(each, str | os.PathLike)]
    return pictures


def _as_pixels(name: str, image: Any) -> NDArray[np.uint8]:
    """Converts a PIL image or an array to bytes [height, width, 3 or 4]."""
    array = _from_pillow(image) if hasattr(image, "getexif") else as_array(image)
    if hasattr(image, "detach") and array.ndim == 3 and array.shape[0] in (1, 3, 4):  # A tensor has its channels first.
        array = np.moveaxis(array, 0, -1)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype == np.bool_:
        array = array.astype(np.float32)
    if array.ndim == 2:
        array = np.stack([array] * 3, axis=-1)
    if array.ndim != 3 or array.shape[2] not in (3, 4) or not (array.dtype == np.uint8 or array.dtype.kind == "f"):
        raise ValueError(
            f"{name} is {array.dtype} {list(array.shape)}, but must be uint8 or floats [height, width, 3 or 4], "
            "or [height, width] for grey"
        )
    if array.dtype == np.uint8:
        return np.ascontiguousarray(array)
    # The margin allows for resampling's overshoot, but catches a scale of 0 to 255, or of -1 to 1.
    if not ((array > -0.25) & (array < 1.25)).all():
        raise ValueError(f"{name} has values from {array.min():g} to {array.max():g}, but floats must be from 0 to 1")
    return np.ascontiguousarray(as_bytes(array))


def _from_pillow(image: Any) -> NDArray[Any]:
    """Converts as the library does for a file: upright, and with 16 bits scaled rather than clipped."""
    from PIL import ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        grey = np.asarray(image)
        if image.mode != "F":
            grey = np.where(grey == image.info.get("transparency", -1), 1, grey.astype(np.float64) / 65535)
        return grey
    return np.asarray(image.convert("RGBA"))
