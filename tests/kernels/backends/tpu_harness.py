"""Checks of TPU kernels that need no TPU: the interpreter for arithmetic, the compiler for legality."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src import tpu_custom_call
from jax.experimental import topologies
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxlib.mlir.passmanager import PassManager

from jaxq.kernels.backends import dispatch
from tests.kernels.quick import compiled_quickly

# Each chip's `device_kind`.
CHIPS = {"v5e": "TPU v5 lite", "v6e": "TPU v6 lite"}

# `.ci/run` installs jaxlib 0.8.1 here. It reads Mosaic modules of up to this version.
OLD_JAXLIB = Path(sys.prefix) / "mosaic-passes"
OLD_MOSAIC_VERSION = 9


class MosaicRefusalError(Exception):
    """A layout pass, or the check of copies, refused a kernel."""


@contextlib.contextmanager
def interpreted(chip=None):
    """Automatic dispatch takes the TPU kernels, and they run on the CPU.

    A read out of bounds raises, memory that was never written holds NaN, and so does a race raise (before
    jax 0.12 it is only printed). Unless `chip` says otherwise, the kernels take their forms for a v5e.
    """
    with (
        as_on(chip) if chip else contextlib.nullcontext(),
        compiled_quickly(),
        pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True)),
        dispatch.assume_device("tpu"),
    ):
        yield


def lower_for(chip, f, *shape_trees):
    """`f` as text, with its kernels in Mosaic. Pallas checks blocks and operations, and needs no libtpu."""
    with as_on(chip):
        return jax.jit(f).trace(*shape_trees).lower(lowering_platforms=("tpu",)).as_text()


def lay_out(chip, f, *shape_trees):
    """Runs `f`'s kernels through Mosaic's layout passes. Gives each one's name and its vector operations."""
    if not OLD_JAXLIB.is_dir():
        command = f"uv pip install --no-deps --target {OLD_JAXLIB} jaxlib==0.8.1"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Mosaic's passes are absent: run {command}")
    modules, serialize = [], tpu_custom_call._lower_mosaic_module_to_asm

    def keep(module, **options):
        modules.append(_in_old_version(module))
        return serialize(module, **options)

    with mock.patch.object(tpu_custom_call, "_lower_mosaic_module_to_asm", keep):
        lower_for(chip, f, *shape_trees)
    assert modules, "no kernel was lowered"
    return [(name, _run_passes(chip, name, text)) for name, text in modules]


def _in_old_version(module):
    with module.context as context, module.operation.location:
        copy, allowed = module.operation.clone(ip=False), context.allow_unregistered_dialects
        name = copy.attributes["sym_name"].value
        context.allow_unregistered_dialects = True
        try:
            options = f"serialize=true target-version={OLD_MOSAIC_VERSION}"
            passes = PassManager.parse(f"builtin.module(mosaic-serde{{{options}}})")
            passes.enable_verifier(False)
            passes.run(copy)
            return name, copy.get_asm(enable_debug_info=True, print_generic_op_form=True)
        finally:
            context.allow_unregistered_dialects = allowed


def _run_passes(chip, name, text):
    """Two jaxlibs cannot share a process, and a pass may crash."""
    command = [sys.executable, Path(__file__).with_name("mosaic_passes.py"), chip[1]]
    environment = os.environ | {"PYTHONPATH": str(OLD_JAXLIB)}
    done = subprocess.run(command, input=text, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise MosaicRefusalError(f"{name} on a {chip}, exit status {done.returncode}: {done.stderr[:1000]}")
    return Counter(json.loads(done.stdout))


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


def as_on(chip):
    device = AbstractDevice(CHIPS[chip], num_cores=1, platform="tpu")
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device))


@functools.cache
def _one_chip(chip):
    pytest.importorskip("libtpu", reason="the TPU compiler is not installed: it is in the extra [plan]")
    return Mesh(np.array(topologies.get_topology_desc(f"{chip}:2x2", "tpu").devices[:1]), ("chip",))
