"""What the TPU kernels need to know of the chip that they are traced for."""

from jax.experimental.pallas import tpu as pltpu

from jaxq.kernels.backends.tiles import cdiv

# A register holds 8 x 128 words.
SUBLANES = 8
LANES = 128
# It holds this many rows of bfloat16.
PACKED_ROWS = 2 * SUBLANES

# The tiles were chosen for this much, and chips since v5 have 64 MiB or more.
_MOST_VMEM_BYTES = 48 * 2**20


def vmem_bytes() -> int:
    """What one kernel may use. A quarter of the chip's is left to the compiler; a v4 has only 16 MiB."""
    if not pltpu.is_tpu_device():
        return _MOST_VMEM_BYTES
    return min(pltpu.get_tpu_info().vmem_capacity_bytes * 3 // 4, _MOST_VMEM_BYTES)


def matrix_depth() -> int:
    """How many products the matrix unit sums in one pass. The interpreter stands in for a v5e."""
    return pltpu.get_tpu_info().mxu_column_size if pltpu.is_tpu_device() else 128


def has_bfloat16_arithmetic() -> bool:
    """Whether the vector unit works on pairs of bfloat16, rather than through float32."""
    return pltpu.is_tpu_device() and pltpu.get_tpu_info().generation >= 6


def has_two_cores() -> bool:
    """Whether two cores share a grid's parallel steps, as on a v4 and a v5p."""
    return pltpu.is_tpu_device() and pltpu.get_tpu_info().num_cores > 1


def block_size(size: int, most: int, unit: int) -> int:
    """The multiple of `unit` that covers `size` at least cost, if each block costs half a unit more.

    The size padded to whole blocks gives the same answer.
    """
    return min(
        range(unit, max(most, unit) + 1, unit), key=lambda block: cdiv(size, block) * (2 * block + unit)
    )
