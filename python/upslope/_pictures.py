"""Converts PIL images and arrays to eight-bit RGB or RGBA."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from upslope import _core


def as_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    return (values.clip(0, 1) * 255).round().astype(np.uint8)


def take_pictures(flags: dict[str, object]) -> list[tuple[str, NDArray[np.uint8]]]:
    """Removes the pictures that are given in memory from `flags`, and returns each with its input's name."""
    pictures = []
    for name in _core.input_names():
        given = flags.get(name)
        # A nested list of numbers is one picture.
        is_several = isinstance(given, list | tuple) and not any(isinstance(each, list | tuple) for each in given)
        values = list(given) if isinstance(given, list | tuple) and is_several else [given]
        if isinstance(given, np.ndarray) and given.ndim == 4:  # These are a clip's frames.
            values = list(given)
        in_memory = [each for each in values if not (each is None or isinstance(each, str | os.PathLike))]
        pictures += [(name, _as_pixels(name, each)) for each in in_memory]
        flags[name] = [each for each in values if isinstance(each, str | os.PathLike)]
    return pictures


def _as_pixels(name: str, image: Any) -> NDArray[np.uint8]:
    """Converts a PIL image or an array to bytes [height, width, 3 or 4]."""
    array = _from_pillow(image) if hasattr(image, "getexif") else np.asarray(image)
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
