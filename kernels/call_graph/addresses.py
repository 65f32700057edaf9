"""One small array that stands for many, by their addresses."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxq.kernels.backends import native

# uint32 [native.HANDLERS and then the arrays, 2], since JAX has no integers of 64 bits by default.
AddressTable = jax.Array

# XLA uses memory in place only if it starts on a cache line.
_ALIGNMENT = 64


class _Owner(np.ndarray):
    """The table's memory. XLA holds it until the last program that reads it has ended, and so holds these."""

    views: list[np.ndarray]


def address_table(arrays: Sequence[Any]) -> AddressTable:
    """The `arrays`, which are on the CPU, stay in place while the table lives, even if deleted or donated."""
    views = [np.ascontiguousarray(array) for array in arrays]
    addresses = np.array([*native.handler_addresses(), *(view.ctypes.data for view in views)], np.uint64)
    owner = _Owner(addresses.nbytes + _ALIGNMENT, np.uint8)
    owner.views = views
    entries = np.frombuffer(owner.data, np.uint64, len(addresses), -owner.ctypes.data % _ALIGNMENT)
    entries[:] = addresses
    table = jax.device_put(entries.view(np.uint32).reshape(-1, 2), may_alias=True)
    if table.unsafe_buffer_pointer() != entries.ctypes.data:
        raise RuntimeError("JAX copied the table of addresses, which would then not keep its arrays alive")
    return table
