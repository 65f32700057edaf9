"""What the Mosaic GPU kernels share: launching, a pipeline of TMA copies, and wgmma's operands.

The kernels state every register layout themselves (Mosaic's lane semantics). That compiles in a fraction of
the time that layout inference takes, and no value moves between threads unless the source says so.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxq.kernels.backends import jax_internals

# Every Hopper has 227 KiB for a block. This leaves 8 of them for barriers and for aligning each buffer.
SHARED_BYTES = 219 * 1024
WGMMA_ROWS = 64
SWIZZLE_BYTES = 128

MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)

_WARPGROUP = "warpgroup"
# Three warpgroups start with 168 registers a thread. The producer hands most of its own to the two consumers.
_PRODUCER_REGISTERS = 24
_CONSUMER_REGISTERS = 240

# loop(body, carry) runs carry = body(step, slot, carry) once each step's copies have landed in `slot`.
Loop = Callable[[Callable[[Any, Any, Any], Any], Any], Any]


def launch(
    body: Callable[..., None],
    name: str,
    out: Any,
    scratch: Sequence[Any],
    grid: dict[str, int],
    consumers: int,
) -> Callable[..., Any]:
    """A kernel with the warpgroups that `TmaPipeline` needs. The grid's last axis varies fastest."""
    return plgpu.kernel(
        body,
        kernel_name=name,
        out_type=out,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=1 if consumers == 1 else consumers + 1,
        thread_name=_WARPGROUP,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True
        ),
    )


class Copy(NamedTuple):
    source: Any
    destination: Any
    condition: Any = True


class TmaPipeline(NamedTuple):
    """The barriers of a ring of shared-memory slots, which TMA fills while consumer warpgroups compute.

    A lone consumer starts its own copies, and leaves room for more blocks on its multiprocessor. Two
    consumers share each slot, and one more warpgroup refills the slots that both have released.
    """

    filled: Any
    released: Any

    @classmethod
    def scratch(cls, slots: int, copies: int, consumers: int) -> "TmaPipeline":
        released = plgpu.Barrier(num_arrivals=consumers, num_barriers=slots) if consumers > 1 else None
        return cls(plgpu.Barrier(num_arrivals=copies, num_barriers=slots), released)

    def run(
        self,
        steps: Any,
        copies: Callable[[Any, Any], Sequence[Copy]],
        consume: Callable[[Any, Loop], Any],
    ) -> Any:
        """`copies(step, slot)` lists what fills a slot. `consume(consumer, loop)` calls `loop` once.

        The loop's body must have awaited every wgmma that reads its slot by the time it returns.
        A lone consumer's result is returned.
        """
        slots = self.filled.shape[0]
        refills = not (isinstance(steps, int) and steps <= slots)

        def fill(step: Any) -> None:
            slot = jax.lax.rem(step, slots)
            for source, destination, condition in copies(step, slot):
                pl.when(condition)(
                    partial(plgpu.copy_gmem_to_smem, source, destination, self.filled.at[slot])
                )

        def release(step: Any, slot: Any) -> None:
            if self.released is None:
                fill(step + slots)
            else:
                plgpu.barrier_arrive(self.released.at[slot])

        def loop(body: Callable[[Any, Any, Any], Any], carry: Any) -> Any:
            def one_step(step: Any, carry: Any) -> Any:
                slot = jax.lax.rem(step, slots)
                plgpu.barrier_wait(self.filled.at[slot])
                carry = body(step, slot, carry)
                if refills:

                    @pl.when(step + slots < steps)
                    def _() -> None:
                        plgpu.commit_smem()  # Orders this step's loads before TMA's next writes.
                        release(step, slot)

                return carry

            return jax.lax.fori_loop(0, steps, one_step, carry)

        if self.released is None:
            pl.loop(0, jnp.minimum(steps, slots) if refills else steps)(fill)
            return consume(0, loop)

        def produce() -> None:
            plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")

            @pl.loop(0, steps)
            def _(step: Any) -> None:
                if refills:
                    pl.when(step >= slots)(
                        lambda: plgpu.barrier_wait(self.released.at[jax.lax.rem(step, slots)])
                    )
                fill(step)

        def compute() -> None:
            plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
            consume(warpgroup, loop)

        warpgroup, consumers = jax.lax.axis_index(_WARPGROUP), jax.lax.axis_size(_WARPGROUP) - 1
        return jax.lax.cond(warpgroup == consumers, produce, compute)


def swizzled(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory in the order that wgmma reads without bank conflicts."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = math.gcd(shape[-1] * itemsize, SWIZZLE_BYTES)
    tiling = plgpu.TilingTransform((8, swizzle // itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))  # type: ignore[abstract]


def store(staging: Any, destination: Any) -> None:
    """Copies what this warpgroup wrote to `staging` out.

    TMA drops what lies past the array's edge, but `destination` must start inside it: Mosaic ignores the
    index along an axis that has a single tile, which the interpreter does not show.
    """
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staging, destination)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def per_row(ref: Any) -> jax.Array:
    """Loads float32 `[..., 64]`, each value into the threads that hold that row of a matrix."""
    return plgpu.load(ref, layout=PER_ROW, optimized=False).astype(jnp.float32)


def per_column(ref: Any) -> jax.Array:
    """Loads `[columns]` as a matrix of equal rows."""
    values = plgpu.load(ref, layout=MATRIX.reduce(0), optimized=False)
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(values, (WGMMA_ROWS, len(values)), (1,)), MATRIX)


def indices(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=MATRIX)


def along_rows(values: jax.Array, columns: int) -> jax.Array:
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(values, (len(values), columns), (0,)), MATRIX)


def is_interpreted() -> bool:
    return jax_internals.is_interpreted()


def wgmma(accumulator: Any, a: Any, b: Any) -> None:
    """Starts `accumulator += a @ b`. `a` is in registers or in shared memory."""
    if not (is_interpreted() and jax.__version_info__ < (0, 12) and isinstance(a, jax.Array)):
        plgpu.wgmma(accumulator, a, b)
        return

    def through_a_ref(ref: Any) -> None:  # That version's interpreter takes no value as `a`.
        ref[...] = a
        plgpu.wgmma(accumulator, ref, b)

    pl.run_scoped(through_a_ref, plgpu.MemorySpace.REGS(a.shape, a.dtype))


def product(a: Any, b: Any) -> jax.Array:
    """`a @ b` in float32, awaited."""

    def multiply(accumulator: Any) -> jax.Array:
        wgmma(accumulator, a, b)
        return accumulator[...]

    return pl.run_scoped(multiply, accumulator_for(a.shape[0], b.shape[1], b.dtype)).astype(jnp.float32)


def accumulator_for(rows: int, columns: int, operands: DTypeLike) -> Any:
    return plgpu.ACC((rows, columns), jnp.int32 if operands == jnp.int8 else jnp.float32)


def from_registers(registers: Sequence[Any], shape: tuple[int, ...], layout: Any, dtype: DTypeLike) -> Any:
    """Inside `inline_mgpu`, a matrix from a thread's registers, which alternate between its two rows."""
    layout = layout.to_mgpu()
    register_type = layout.registers_element_type(mgpu.utils.dtype_to_ir_type(dtype))
    typed = np.array([mgpu.utils.bitcast(register, register_type) for register in registers], dtype=object)
    return mgpu.FragmentedArray(
        _registers=typed.reshape(layout.registers_shape(shape)),
        _layout=layout,
        _is_signed=mgpu.utils.is_signed(dtype),
    )


def operand_layout(dtype: DTypeLike) -> Any:
    return plgpu.Layout.WGMMA_8BIT if jnp.dtype(dtype).itemsize == 1 else MATRIX


def interleaved(x: jax.Array, axis: int = 1) -> jax.Array:
    """Each 16 entries along `axis` in the order 0, 8, 1, 9, ...

    A thread holds columns 2i, 2i + 1, 2i + 8 and 2i + 9 of a 16-bit operand or an accumulator, but columns 4i
    to 4i + 3 of an 8-bit operand. With the other operand in this order, no value has to change threads.
    """
    return (
        x.reshape(*x.shape[:axis], -1, 2, 8, *x.shape[axis + 1 :])
        .swapaxes(axis + 1, axis + 2)
        .reshape(x.shape)
    )
