"""Work that a block divides among its four warps, which Pallas otherwise treats as one thread."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm

from jaxq.kernels.backends import hopper

WARPS, LANES = 4, 32
FEW_ROWS_COLUMNS = 16
# With so many more entries, eight rows in shared memory can be read together without a bank conflict.
BANK_PADDING = 8

# `ldmatrix` reads four matrices of 8 rows, each row of eight 16-bit numbers.
_MATRIX_SIDE, _MATRICES = 8, 4


def few_rows(rows: int) -> Any:
    """The layout of a matrix of very few `rows`. Each row stays in one warp, 16 columns at a time."""
    apart = math.gcd(rows, WARPS)
    copies = plgpu.Replicated(WARPS // apart)
    return plgpu.Layout.TILED(
        plgpu.Tiling(((apart, FEW_ROWS_COLUMNS), (1,))),
        warp_dims={1: (copies,), 2: (-3, copies), 4: (-3,)}[apart],
        lane_dims=(plgpu.Replicated(LANES // FEW_ROWS_COLUMNS), -2),
        vector_dim=-1,
    )


def load_rows(ref: Any) -> jax.Array:
    """Loads a matrix as float32, in the layout `few_rows`."""
    return plgpu.load(ref, layout=few_rows(ref.shape[0]), optimized=False).astype(jnp.float32)


def spread(vector: Any, shape: tuple[int, ...], axis: int) -> jax.Array:
    """A matrix in `few_rows` whose every row (`axis` 1) or column (0) is `vector`, which may be a ref."""
    layout = few_rows(shape[0])
    if not isinstance(vector, jax.Array):
        vector = plgpu.load(vector, layout=layout.reduce(1 - axis), optimized=False).astype(jnp.float32)
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, shape, (axis,)), layout)


def store_vector(ref: Any, values: jax.Array, layout: Any) -> None:
    """Stores `values`, which are in `layout`. Pallas's own store fails on a vector of one entry."""
    if hopper.is_interpreted():
        ref[...] = values
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    def store(_: Any, ref: Any, values: mgpu.FragmentedArray) -> None:
        values.store_untiled(ref, optimized=False)

    store(ref, values)
    barrier()


def barrier() -> None:
    """Each warp waits for the others, and no load or store moves past this point."""
    if not hopper.is_interpreted():
        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def by_warp(quarter: Callable[[Any, Any], jax.Array], layout: Any) -> jax.Array:
    """An array in `layout`, which gives each warp a quarter of the last axis.

    `quarter(warp, quarters_layout)` loads one of them. It may not branch on `warp`, nor store.
    """
    own_layout = one_warps(layout)
    if hopper.is_interpreted():
        return jnp.concatenate([quarter(warp, own_layout) for warp in range(WARPS)], axis=-1)
    own = quarter(_warp_index(), own_layout)
    shape = (*own.shape[:-1], WARPS * own.shape[-1])

    @plgpu.inline_mgpu(arg_types=(own_layout,), return_type=plgpu.ShapeDtypeStruct(shape, own.dtype, layout))
    def rename(_: Any, values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return hopper.from_registers(list(values.registers.flat), shape, layout, own.dtype)

    return rename(own)


def one_warps(layout: Any) -> Any:
    """`layout` without its first tile, which only divides the last axis among the warps."""
    whole = layout.to_mgpu()
    return plgpu.Layout.TILED(
        plgpu.Tiling(whole.tiling.tiles[1:]), (plgpu.Replicated(WARPS),), whole.lane_dims, whole.vector_dim
    )


def right_operands(x: Any, columns: int) -> jax.Array:
    """For `mma.accumulate`, a right operand for each warp: its own `columns` of `x`, transposed.

    `x` is 16-bit `[up to 8 tokens, 4 * columns + padding]` in shared memory. Its last token is repeated.
    """
    last_token = x.shape[0] - 1
    if hopper.is_interpreted():
        tokens = x[...][jnp.minimum(jnp.arange(_MATRIX_SIDE), last_token), : WARPS * columns]
        return tokens.T.reshape(WARPS, columns, _MATRIX_SIDE)
    shape, layout = (columns, _MATRIX_SIDE), plgpu.Layout.MMA_RHS(x.dtype)

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(),), return_type=plgpu.ShapeDtypeStruct(shape, x.dtype, layout)
    )
    def load(_: Any, ref: Any) -> mgpu.FragmentedArray:
        word = mgpu.utils.dtype_to_ir_type(jnp.int32)
        thread = mgpu.FragmentedArray.splat(mgpu.utils.thread_idx(), (), is_signed=False)
        # Lanes 8i to 8i + 7 each name one row of matrix i, which becomes every lane's register i.
        token, matrix = (thread % _MATRIX_SIDE).min(last_token), thread % LANES // _MATRIX_SIDE
        offset = token * x.shape[1] + thread // LANES * columns + matrix * _MATRIX_SIDE
        start = mgpu.utils.getelementptr(
            mgpu.utils.memref_ptr(ref), [offset.registers.item()], ref.type.element_type
        )
        registers: list[Any] = []
        for column in range(0, columns, _MATRICES * _MATRIX_SIDE):
            address = mgpu.utils.getelementptr(start, [column], ref.type.element_type)
            matrices = nvvm.ldmatrix(
                address,
                num=_MATRICES,
                layout=nvvm.MMALayout.row,
                shape=ir.Attribute.parse("#nvvm.ld_st_matrix_shape<m=8, n=8>"),
                elt_type=nvvm.LdStMatrixEltType.B16,
            )
            registers += [llvm.extractvalue(word, matrices, [index]) for index in range(_MATRICES)]
        return hopper.from_registers(registers, shape, layout, x.dtype)

    return load(x)


def _warp_index() -> jax.Array:
    @plgpu.inline_mgpu(
        return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), plgpu.Layout.WG_SPLAT(()))
    )
    def index(_: Any) -> mgpu.FragmentedArray:
        return mgpu.FragmentedArray.splat(mgpu.utils.warp_idx(sync=False), (), is_signed=True)

    return index()
