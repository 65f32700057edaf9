"""The CPU kernels' own tests, on the library as it is built for ARM, under qemu-user."""

import os
import shutil
import subprocess
from pathlib import Path

import jax
import jaxlib
import numpy as np
import pytest

import hatch_build
from jaxq.kernels.backends import native
from tests.kernels import test_delta_rule
from tests.kernels.attention import test_attention_cpu
from tests.kernels.fused_attention import test_fused_attention
from tests.kernels.fused_matmul import test_fused_matmul
from tests.kernels.matmul import test_matmul_compact, test_matmul_cpu
from tests.kernels.paged_attention import test_paged_attention
from tests.kernels.quick import compiled_quickly

pytestmark = pytest.mark.heavy

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
BUILDS = ("portable", "neon-dotprod")
# XLA's numbers for them.
TYPES = {"int8": 2, "int32": 4, "int64": 5, "uint8": 6, "float16": 10, "float32": 11, "bfloat16": 16}
# Each code, form of scale and kernel once.
IN_CI = (
    "q1_0",
    "affine2",
    "q4_k",
    "q5_0",
    "q6_k",
    "q8_0",
    "gptq3",
    "iq4_nl",
    "nvfp4",
    "nf4",
    "nf4-16",
    "fp8-block",
    "int8-101",
)


@pytest.fixture(scope="module")
def emulate(tmp_path_factory):
    """Calls a symbol of the library on an emulated CPU."""
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"it needs {COMPILER} and {EMULATOR}")
    folder, here = tmp_path_factory.mktemp("arm"), Path(__file__).parent
    hatch_build.compile_library(Path(native.__file__).parents[2], folder / "library", [COMPILER], "aarch64")
    headers = Path(jaxlib.__file__).parent / "include"
    subprocess.run(
        [COMPILER, "-w", "-I", headers, here / "call_handler.cc", "-o", folder / "call"], check=True
    )

    def call(symbol, items=b"", cpu="neoverse-n1"):
        command = [
            EMULATOR,
            "-cpu",
            cpu,
            "-L",
            "/usr/aarch64-linux-gnu",
            folder / "call",
            folder / "library",
            symbol,
        ]
        return subprocess.run(command, input=items, stdout=subprocess.PIPE, check=True).stdout

    return call


@pytest.fixture(scope="module")
def new_traces():
    """Part of jit's key, so that no trace is shared with the tests of this machine's own library."""
    return jax.make_user_context(False)


@pytest.fixture(autouse=True)
def on_arm(emulate, new_traces, monkeypatch):
    def ffi_call(symbol, described, input_output_aliases=None, **options):
        specs, structure = jax.tree.flatten(described)

        def run(attributes, *inputs):
            results = [np.zeros(spec.shape, spec.dtype) for spec in specs]
            sources = {result: str(source) for source, result in (input_output_aliases or {}).items()}
            items = [("i", "-", one) for one in inputs] + [
                ("r", sources.get(index, "-"), one) for index, one in enumerate(results)
            ]
            items += [("a", name, value) for name, value in sorted(attributes.items())]
            output = emulate(symbol, b"".join(item_bytes(*item) for item in items))
            parts = np.split(np.frombuffer(output, np.uint8), np.cumsum([one.nbytes for one in results])[:-1])
            return [part.view(one.dtype).reshape(one.shape) for part, one in zip(parts, results, strict=True)]

        return lambda *inputs, **attributes: jax.tree.unflatten(
            structure, jax.pure_callback(lambda *arrays: run(attributes, *arrays), specs, *inputs)
        )

    monkeypatch.setattr(jax.ffi, "ffi_call", ffi_call)
    monkeypatch.setattr(native, "INSTRUCTION_SETS", BUILDS)
    monkeypatch.setattr(native, "instruction_sets", lambda: BUILDS)
    monkeypatch.setattr(native, "has_byte_dots", lambda name: name == "neon-dotprod")
    with new_traces(True), compiled_quickly():
        yield


def item_bytes(kind, name, value):
    array = np.asarray(value)
    words = [kind, name, TYPES[array.dtype.name], array.nbytes, array.ndim, *array.shape]
    return " ".join(map(str, words)).encode() + b"\n" + array.tobytes()


def test_dot_products_are_used_only_where_the_cpu_has_them(emulate):
    assert [emulate("jaxq_instruction_sets", cpu=cpu) for cpu in ("cortex-a72", "neoverse-n1")] == [
        b"1",
        b"2",
    ]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in IN_CI else [pytest.mark.slow]) for name in test_matmul_cpu.CASES],
)
def test_products(name):
    test_matmul_cpu.test_products(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", test_matmul_compact.TYPES)
def test_compact_types(name):
    test_matmul_compact.test_products(name)


def test_two_bit_codes_by_table():
    test_matmul_cpu.test_two_bit_codes_in_both_layouts("pq2_0")


def test_attention():
    test_paged_attention.test_every_instruction_set_computes_the_definition("float16", "fp8")
    test_paged_attention.test_decoding_straight_from_bfloat16_has_the_bits_of_a_prompt(2, 96, 70)


@pytest.mark.parametrize("precision", ["float", "int8"])
def test_flash_attention(precision):
    test_attention_cpu.test_every_instruction_set_computes_the_definition(precision, 70, 70, 9, True)


def test_the_delta_rule():
    test_delta_rule.test_every_instruction_set_computes_the_definition()


def test_fused_kernels():
    test_fused_matmul.test_every_instruction_set_is_exact_in_floats_and_close_in_int8("gelu")
    test_fused_attention.test_a_centred_int8_cache_with_sinks()
