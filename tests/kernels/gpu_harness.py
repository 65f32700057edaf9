"""Runs Mosaic GPU kernels in the interpreter, and compiles them for cards that are not there."""

import os
import re
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxq.kernels import dispatch
from jaxq.plan.targets import find_target
from tests.kernels.quick import compiled_quickly


def _end_blocks_together(*, token):
    """When one device ends a block, the interpreter resets every device's clocks and accumulators.

    A device that is still in its block would then report races that are not there.
    """
    memory = gpu_callbacks._get_shared_memory()
    if memory.barrier.wait() == 0:
        memory.reset_per_cluster_state()
    memory.barrier.wait()
    return token


@contextmanager
def interpreted(chip="h100"):
    """Automatic dispatch takes `chip`'s kernels, which run on the CPU. A data race fails the test.

    Under `on_gpu.py` there is a card, and they run on that.
    """
    if jax.default_backend() == "gpu":
        yield
        return
    # jax 0.11 takes one block's buffers for the next block's, and reports races between them.
    params = plgpu.InterpretGPUParams(detect_races=jax.__version_info__ >= (0, 12))
    with (
        mock.patch.object(gpu_callbacks, "cluster_finished", _end_blocks_together),
        plgpu.force_gpu_interpret_mode(params),
        dispatch.assume_device(chip),
        compiled_quickly(),
    ):
        try:
            yield
            jax.effects_barrier()
        except Exception:
            # Otherwise every later kernel in the process would fail with this one's error.
            gpu_callbacks.reset_gpu_interpret_mode_state()
            jax._src.dispatch.runtime_tokens.clear()
            raise


def by_thread(array, layout):
    """Each thread's elements in the order of its registers, by Mosaic's definition of `layout`."""
    layout = layout.to_mgpu()
    for tile in layout.tiling.tiles:
        kept = array.ndim - len(tile)
        split = [n for size, t in zip(array.shape[kept:], tile, strict=True) for n in (size // t, t)]
        array = array.reshape(*array.shape[:kept], *split)
        array = array.transpose(*range(kept), *range(kept, array.ndim, 2), *range(kept + 1, array.ndim, 2))
    threads = (*layout.warp_dims, *layout.lane_dims)
    return np.ascontiguousarray(np.moveaxis(array, threads, range(len(threads)))).reshape(128, -1)


@dataclass(frozen=True)
class Compilation:
    """`ptx` and `ptxas` are the code and the assembler's report for all of the function's Pallas kernels."""

    executable: jax.stages.Compiled
    ptx: str
    ptxas: str

    @property
    def wgmma_types(self):
        """Such as `s32.s8.s8`."""
        return set(re.findall(r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k\d+\.(\S+)", self.ptx))

    @property
    def mma_types(self):
        return set(re.findall(r"\bmma\.sync\.aligned\.m16n8k\d+\.row\.col\.(\w+\.\w+\.\w+)", self.ptx))

    @property
    def temporary_bytes(self):
        return self.executable.memory_analysis().temp_size_in_bytes

    def assert_clean(self):
        """Neither spills nor serialised wgmma instructions fail a compilation."""
        assert set(re.findall(r"(\d+) bytes spill", self.ptxas)) == {"0"}, self.ptxas
        assert "Potential Performance Loss" not in self.ptxas, self.ptxas
        # With fewer registers to share out, the consumers would wait for theirs for ever.
        assert "setmaxnreg" not in self.ptx or "Used 168 registers" in self.ptxas, self.ptxas


def compile_for(chip, function, *shape_trees):
    """Compiles `function` for trees of arrays or shapes. Automatic dispatch sees `chip`."""
    pytest.importorskip("jax_cuda13_plugin")
    target = find_target(chip)
    mesh = Mesh(target.devices, ("device",))
    whole = NamedSharding(mesh, PartitionSpec())
    arguments = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=whole), shape_trees
    )
    with tempfile.TemporaryDirectory() as folder:
        dumps = {"MOSAIC_GPU_DUMP_TO": folder, "MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_PTXAS": "1"}
        with mock.patch.dict(os.environ, dumps), target.compiling(mesh):
            executable = jax.jit(function).lower(*arguments).compile()
        ptx, ptxas = (
            "".join(map(Path.read_text, Path(folder).glob(f"*.{kind}"))) for kind in ("ptx", "ptxas")
        )
    return Compilation(executable, ptx, ptxas)


compile_for_h100 = partial(compile_for, "h100")
