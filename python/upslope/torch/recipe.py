"""How to train in fp8, as in `transformer_engine.common.recipe`."""

from dataclasses import dataclass
from enum import Enum


class Format(Enum):
    """Inputs and weights are e4m3 in both. The value is the gradients' format."""

    E4M3 = "e4m3"
    HYBRID = "e5m2"


@dataclass
class Float8CurrentScaling:
    """Each factor of a product is scaled by its own amax."""

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None


class DelayedScaling:
    """A script may make one while its fp8 is off. `autocast` refuses to train by it."""

    def __init__(self, *arguments: object, **options: object) -> None:
        pass
