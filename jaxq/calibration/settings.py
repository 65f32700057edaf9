"""The arguments of `jaxq.calibrate`, checked."""

import math
from dataclasses import dataclass
from numbers import Real

from jaxq.errors import JaxqError

ATTENTION_SCALES = "fp8-attention"

_RANGES = {
    "steps": (0, 10**7),
    "block_steps": (0, 10**7),
    "samples": (1, 10**6),
    "batch": (1, 4096),
    "context": (4, 2**20),
    "seed": (0, 2**32 - 1),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None leaves a choice to the kind of model and the recipe."""

    steps: int | None = None
    block_steps: int | None = None
    minutes: float | None = None
    samples: int | None = None
    batch: int | None = None
    context: int | None = None
    height: int | None = None
    width: int | None = None
    sampling_steps: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, (lowest, highest) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not lowest <= value <= highest):
                raise JaxqError(f"{name} is {value!r}: give a whole number from {lowest} to {highest}")
        if self.minutes is None:
            return
        if not isinstance(self.minutes, Real) or not 0 < self.minutes < math.inf:
            raise JaxqError(f"minutes is {self.minutes!r}: give a positive number")
        if self.steps is not None:
            raise JaxqError(f"steps={self.steps} and minutes={self.minutes} both set the length: give one")

    def refuse(self, kind: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise JaxqError(
                    f"{name} is {getattr(self, name)!r}, but {kind} has no use for it: leave it out"
                )

    def given(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if value is not None}
