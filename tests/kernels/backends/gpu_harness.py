"""Runs Mosaic GPU kernels in the interpreter, and compiles them for cards that are not there."""

import functools
import importlib
import math
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src.interpreters import mlir
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.backend import get_compile_options
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxq.kernels.backends import dispatch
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
        # Hopper also runs the other cards' kernels, if its own are passed over.
        with dispatch.without_kernels(
            frozenset(() if chip == "h100" else ("matmul.gpu", "paged_attention.gpu", "fused_attention.gpu"))
        ):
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
    # Where all warps hold the same elements, there are only one warp's threads.
    threads = [axis for axis in (*layout.warp_dims, *layout.lane_dims) if isinstance(axis, int)]
    count = math.prod(array.shape[axis] for axis in threads)
    return np.ascontiguousarray(np.moveaxis(array, threads, range(len(threads)))).reshape(count, -1)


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
        assert set(re.findall(r"\.target (sm_\w+)", self.ptx)) == set(
            re.findall(r"for '(sm_\w+)'", self.ptxas)
        )
        assert "Potential Performance Loss" not in self.ptxas, self.ptxas
        # With fewer registers to share out, the consumers would wait for theirs for ever.
        assert "setmaxnreg" not in self.ptx or "Used 168 registers" in self.ptxas, self.ptxas


def compile_for(chip, function, *shape_trees):
    """Compiles `function` for trees of arrays or shapes. Automatic dispatch sees `chip`.

    A process can assemble for only one card. This one's is the H100, and each other card has a worker.
    """
    pytest.importorskip("jax_cuda13_plugin")
    target = find_target(chip)
    mesh = Mesh(target.devices, ("device",))
    whole = NamedSharding(mesh, PartitionSpec())
    arguments = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=whole), shape_trees
    )
    with target.compiling(mesh):
        lowered = jax.jit(function).lower(*arguments)
    if chip == "h100":
        return _with_dumps(target, lowered.compile)
    return _worker(chip).submit(_compile_module, chip, lowered.as_text()).result()


def _with_dumps(target, compile_it):
    target.claim_assembler()
    with tempfile.TemporaryDirectory() as folder:
        dumps = {"MOSAIC_GPU_DUMP_TO": folder, "MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_PTXAS": "1"}
        # A program from the cache would leave no dumps.
        with mock.patch.dict(os.environ, dumps), jax._src.config.enable_compilation_cache(False):
            executable = compile_it()
        ptx, ptxas = (
            "".join(map(Path.read_text, Path(folder).glob(f"*.{kind}"))) for kind in ("ptx", "ptxas")
        )
    return Compilation(executable, ptx, ptxas)


@dataclass(frozen=True)
class _CompiledElsewhere:
    """The part of `jax.stages.Compiled` that the tests read."""

    text: str
    temp_size_in_bytes: int

    def as_text(self):
        return self.text

    def memory_analysis(self):
        return self


@functools.cache
def _worker(chip):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _compile_module(chip, module):
    importlib.import_module("jax.experimental.mosaic.gpu")  # Registers the kernels' compiler.
    target = find_target(chip)

    def compile_it():
        devices, options = (
            jax._src.lib.xla_client.DeviceList(tuple(target.devices)),
            get_compile_options(1, 1),
        )
        with mlir.make_ir_context():
            executable = target.devices[0].client.compile(mlir.ir.Module.parse(module), devices, options)
        [optimised] = executable.hlo_modules()
        return _CompiledElsewhere(
            optimised.to_string(), executable.get_compiled_memory_stats().temp_size_in_bytes
        )

    return _with_dumps(target, compile_it)


compile_for_h100 = functools.partial(compile_for, "h100")
