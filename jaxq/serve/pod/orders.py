"""What the leader tells the followers, as bytes."""

import io
import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np


class Order(NamedTuple):
    """`model` is a position, since a name may be a path that differs between hosts. `details` is plain JSON.

    A host has one image job at most, which `start` replaces.
    """

    kind: Literal["idle", "step", "start", "advance", "stop"]
    model: int = 0
    details: Any = None
    arrays: Sequence[np.ndarray] = ()

    def encode(self) -> bytes:
        file = io.BytesIO()
        file.write(json.dumps([self.kind, self.model, self.details, len(self.arrays)]).encode() + b"\n")
        for array in self.arrays:
            np.save(file, array, allow_pickle=False)
        return file.getvalue()

    @classmethod
    def decode(cls, data: bytes) -> "Order":
        file = io.BytesIO(data)
        kind, model, details, count = json.loads(file.readline())
        return cls(kind, model, details, [np.load(file, allow_pickle=False) for _ in range(count)])
