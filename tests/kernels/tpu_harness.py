"""Two checks of TPU kernels that need no TPU: the interpreter for arithmetic, the compiler for legality."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxq.kernels import dispatch

CHIPS = ("v5e", "v6e")


@contextlib.contextmanager
def interpreted():
    """Automatic dispatch takes the TPU kernels, and they run on the CPU.

    A read out of bounds raises, memory that was never written holds NaN, and so does a race raise (before
    jax 0.12 it is only printed).
    """
    with (
        pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True)),
        dispatch.assume_device("tpu"),
    ):
        yield


def compile_for(chip, f, *shape_trees):
    """`f` compiled for one chip. Only the shapes and types of the arguments' leaves are read."""
    mesh = _one_chip(chip)
    sharding = NamedSharding(mesh, PartitionSpec())
    arguments = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), shape_trees)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(f).lower(*arguments).compile()


def kernel_calls(compiled):
    """The lines of a compiled program that call a Pallas kernel. Each starts with the kernel's name."""
    return [line.strip() for line in compiled.as_text().splitlines() if '"tpu_custom_call"' in line]


@functools.cache
def _one_chip(chip):
    pytest.importorskip("libtpu")
    return Mesh(np.array(topologies.get_topology_desc(f"{chip}:2x2", "tpu").devices[:1]), ("chip",))
