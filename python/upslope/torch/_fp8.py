"""TransformerEngine's switch for fp8, which a script may leave in place while it is off."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


@contextmanager
def autocast(
    enabled: bool = True, calibrating: bool = False, recipe: object = None, amax_reduction_group: object = None
) -> Iterator[None]:
    if enabled or calibrating:
        raise ValueError("autocast: fp8 training is not served. Give enabled=False")
    yield


def fp8_autocast(
    enabled: bool = True, calibrating: bool = False, fp8_recipe: object = None, fp8_group: object = None
) -> AbstractContextManager[None]:
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)
