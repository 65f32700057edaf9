"""The arguments of `jaxq.calibrate`, `jaxq.finetune` and `jaxq.fold`, checked."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from jaxq.errors import JaxqError
from jaxq.fields import checked_integer

ATTENTION_SCALES = "fp8-attention"

_RANGES = {
    "rank": (1, 1024),
    "steps": (0, 10**7),
    "samples": (1, 10**6),
    "batch": (1, 4096),
    "context": (4, 2**20),
    "seed": (0, 2**32 - 1),
}


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """None leaves a choice to the model and the data."""

    steps: int | None = None
    epochs: float | None = None
    batch: int | None = None
    learning_rate: float | None = None
    context: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        _check_integers(self)
        _require_positive(self, "epochs", "learning_rate")
        if self.steps is not None and self.epochs is not None:
            raise JaxqError(f"steps={self.steps} and epochs={self.epochs} both set the length: give one")


@dataclass(frozen=True, kw_only=True)
class FinetuningSettings(TrainingSettings):
    rank: int | None = None
    alpha: float | None = None
    beta: float | None = None
    targets: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_positive(self, "alpha", "beta")
        names = self.targets.split(",") if isinstance(self.targets, str) else self.targets
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise JaxqError(
                f'targets is {self.targets!r}: give names of layers, such as ["q_proj", "v_proj"]'
            )
        object.__setattr__(self, "targets", tuple(name.strip().lower() for name in names if name.strip()))


@dataclass(frozen=True, kw_only=True)
class CalibrationSettings:
    """None leaves a choice to the kind of model and the recipe."""

    steps: int | None = None
    minutes: float | None = None
    samples: int | None = None
    batch: int | None = None
    context: int | None = None
    height: int | None = None
    width: int | None = None
    sampling_steps: int | None = None
    rotate: bool | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        _check_integers(self)
        _require_positive(self, "minutes")
        if self.rotate not in (None, False, True):
            raise JaxqError(f"rotate is {self.rotate!r}: give True or False")
        object.__setattr__(self, "rotate", True if self.rotate else None)
        if self.minutes is not None and self.steps is not None:
            raise JaxqError(f"steps={self.steps} and minutes={self.minutes} both set the length: give one")

    def refuse(self, kind: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise JaxqError(
                    f"{name} is {getattr(self, name)!r}, but {kind} has no use for it: leave it out"
                )

    def given(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if value is not None}


def require_known(function: str, given: Collection[str], settings: Any) -> None:
    known = [field.name for field in fields(settings)]
    if unknown := sorted(set(given) - set(known)):
        raise JaxqError(f"{function} has no setting {unknown[0]!r}: choose from {', '.join(known)}")


def _check_integers(settings: object) -> None:
    """Stores each as an `int`, since the report's JSON cannot hold NumPy's."""
    for name, limits in _RANGES.items():
        if (value := getattr(settings, name, None)) is not None:
            object.__setattr__(settings, name, checked_integer(name, value, *limits))


def _require_positive(settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        if value is not None and (not isinstance(value, Real) or not 0 < value < math.inf):  # type: ignore[operator]
            raise JaxqError(f"{name} is {value!r}: give a positive number")
