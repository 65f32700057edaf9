"""Every TPU kernel passes Mosaic's layout passes with aligned copies, and faulty kernels do not."""

from functools import partial

import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxq.kernels.backends import dispatch
from jaxq.kernels.weights.weight_types import WEIGHT_TYPES
from tests.kernels.backends import tpu_cases as cases
from tests.kernels.backends.tpu_cases import BONSAI_HEADS, FLUX_HEADS, MLP_DOWN, QKV, VOCABULARY, shaped
from tests.kernels.backends.tpu_harness import CHIPS, MosaicRefusalError, lay_out, lower_for
from tests.kernels.backends.tpu_layer import operations_of_a_layer

pytestmark = pytest.mark.heavy

# A call, and how many vector operations its kernels may have on a v5e and on a v6e. The bounds leave a tenth
# to spare. A loop's body counts once, and both sides of a branch count.
CALLS = {
    "packed_matmul_decode 1bit": (partial(cases.matmul, "1bit", VOCABULARY, 1), 3150, 3500),
    "packed_matmul_decode q4_k": (partial(cases.matmul, "q4_k", QKV, 1), 7650, 8600),
    "packed_matmul_prefill 1bit": (partial(cases.matmul, "1bit", MLP_DOWN, 512), 6600, 4000),
    "packed_matmul_prefill affine8": (partial(cases.matmul, "affine8", QKV, 64), 6650, 3850),
    "packed_matmul_int8": (partial(cases.matmul, "int8", QKV, 512, "int8"), 4750, 5150),
    "fused_matmul 1bit qkv": (partial(cases.fused, ["q1_0"] * 3, 1, (4096, 1024, 1024)), 9400, 10150),
    "fused_matmul 1bit residual": (partial(cases.fused, ["q1_0"], 1, (4096,), 12288), 3100, 3500),
    "fused_matmul q4_k gate": (
        partial(cases.fused, ["q4_k"] * 2, 1, (12288,) * 2, gating="silu"),
        15150,
        16400,
    ),
    "fused_matmul q4_k_m qkv": (
        partial(cases.fused, ["q4_k", "q4_k", "q6_k"], 4, (4096, 1024, 1024)),
        28400,
        27550,
    ),
    "fused_matmul batch": (partial(cases.fused, ["q1_0"] * 2, 72, (12288,) * 2, gating="gelu"), 12700, 7350),
    "grouped_matmul_decode": (partial(cases.experts, "q4_k", 1), 3650, 4600),
    "grouped_matmul_prefill": (partial(cases.experts, "mxfp4", 512, 32, 4, (2880, 2880)), 4900, 4350),
    "int8_matmul": (partial(cases.projection, 4608, 3072, 9216), 2900, 2850),
    "flash_attention int8": (partial(cases.flash, "int8", FLUX_HEADS, 4608), 6900, 6650),
    "flash_attention fp8 causal": (partial(cases.flash, "fp8", BONSAI_HEADS, 4096, True), 17750, 17800),
    "splash": (partial(cases.flash, "float", FLUX_HEADS, 4608), 3950, 4050),
    "paged_write decoding": (
        partial(cases.paged, "bfloat16", 16, 1, heads=(4, 1, 128), writes=True),
        700,
        650,
    ),
    "paged_attention decoding": (partial(cases.paged, "bfloat16", 16, 1), 4100, 4000),
    "paged_attention int8 decoding": (partial(cases.paged, "int8", 16, 1), 8350, 6000),
    "paged_attention int8 odd heads": (partial(cases.paged, "int8", 16, 1, heads=(9, 9, 64)), 9450, 6800),
    "paged_write int8 prompt": (partial(cases.paged, "int8", 2, 512, "int8", writes=True), 42800, 39150),
    "paged_write window": (
        partial(cases.paged, "bfloat16", 2, 64, "fp8", (8, 2, 256), 128, True),
        25000,
        24550,
    ),
    "fused_attention": (partial(cases.fused_decoding, "bfloat16", 16), 4500, 4450),
    "fused_attention one head": (partial(cases.fused_decoding, "bfloat16", 1, heads=(4, 1, 128)), 750, 750),
    "fused_attention int8": (partial(cases.fused_decoding, "int8", 40, "int8"), 8000, 6750),
    "fused_attention odd heads": (
        partial(cases.fused_decoding, "int8", 3, heads=(9, 3, 64), window=128),
        3650,
        2750,
    ),
    "fused_attention partial rope": (
        partial(cases.fused_decoding, "bfloat16", 24, "fp8", (16, 2, 256), pairs=32),
        3850,
        3850,
    ),
    "delta_rule": (cases.delta_rule, 200, 200),
}
BY_DEFAULT = {
    ("packed_matmul_decode 1bit", "v5e"),
    ("packed_matmul_prefill affine8", "v6e"),
    ("packed_matmul_int8", "v5e"),
    ("grouped_matmul_decode", "v6e"),
    ("int8_matmul", "v6e"),
    ("flash_attention int8", "v5e"),
    ("paged_write decoding", "v6e"),
    ("paged_attention int8 decoding", "v5e"),
    ("fused_attention one head", "v5e"),
    ("delta_rule", "v5e"),
}


def laid_out(chip, call):
    with dispatch.assume_device(chip):
        arguments = call()
    return lay_out(chip, *arguments)


@pytest.mark.parametrize(
    ("case", "chip"),
    [
        pytest.param(case, chip, marks=() if (case, chip) in BY_DEFAULT else pytest.mark.slow)
        for case in CALLS
        for chip in CHIPS
    ],
)
def test_a_kernel_is_laid_out_within_its_count_of_operations(case, chip):
    call, *bounds = CALLS[case]
    kernels = laid_out(chip, call)
    assert any(name.startswith(case.split()[0]) for name, _ in kernels)
    most = dict(zip(CHIPS, bounds, strict=True))[chip]
    assert most / 2 < sum(counts.total() for _, counts in kernels) <= most


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 64])
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_every_type_of_weight_is_laid_out(name, chip, tokens):
    [(kernel, _)] = laid_out(chip, partial(cases.typed_matmul, name, tokens))
    assert kernel.startswith("packed_matmul")


@pytest.mark.slow
def test_a_decoding_layer_is_five_kernels_and_little_else():
    operations = operations_of_a_layer("v5e")
    assert operations["custom_call"] == 5
    assert operations.keys() <= {"custom_call", "reshape", "broadcast_in_dim", "bitcast_convert"}


def in_vmem(body, x, out):
    """A kernel that stores `body(ref, index)`, where the index is known only when it runs."""

    def kernel(index, ref, out_ref):
        out_ref[...] = body(ref, index[0])

    specs = [pl.BlockSpec(memory_space=space) for space in (pltpu.SMEM, pltpu.VMEM)]
    return pl.pallas_call(kernel, out, in_specs=specs), shaped(1, dtype=jnp.int32), x


def copying(part, source, target):
    """A kernel that copies `part(ref, index)` of a float32 array in HBM."""

    def kernel(index, ref, out_ref, semaphore):
        copy = pltpu.make_async_copy(part(ref, index[0]), out_ref, semaphore)
        copy.start()
        copy.wait()

    specs = [pl.BlockSpec(memory_space=space) for space in (pltpu.SMEM, pl.ANY)]
    call = pl.pallas_call(
        kernel, floats(*target), in_specs=specs, scratch_shapes=[pltpu.SemaphoreType.DMA(())]
    )
    return call, shaped(1, dtype=jnp.int32), floats(*source)


floats, int8s = partial(shaped, dtype=jnp.float32), partial(shaped, dtype=jnp.int8)
FAULTS = {
    "int8 addition": (
        partial(in_vmem, lambda ref, _: ref[...] + ref[...], int8s(32, 128), int8s(32, 128)),
        "arith.addi",
    ),
    "reshape": (
        partial(in_vmem, lambda ref, _: ref[...].reshape(32, 50), floats(8, 200), floats(32, 50)),
        "shape cast",
    ),
    "load at any lane": (
        partial(in_vmem, lambda ref, i: ref[:, pl.ds(i, 128)], floats(8, 512), floats(8, 128)),
        "multiple of 128",
    ),
    "load at any packed row": (
        partial(in_vmem, lambda ref, i: ref[pl.ds(i, 16)], shaped(64, 256), shaped(16, 256)),
        "multiple of 8",
    ),
    "copy of one page's scales from a flat pool": (
        partial(copying, lambda ref, i: ref.at[pl.ds(i, 1)], (64, 256), (1, 256)),
        "not aligned to tiles",
    ),
    "copy from within a tile": (
        partial(copying, lambda ref, i: ref.at[pl.ds(4 * i, 8)], (64, 256), (8, 256)),
        "not aligned to tiles",
    ),
    "copy of half a tile": (
        partial(copying, lambda ref, i: ref.at[pl.ds(8 * i, 4)], (64, 256), (4, 256)),
        "not aligned to tiles",
    ),
}


@pytest.mark.parametrize("chip", ["v5e", pytest.param("v6e", marks=pytest.mark.slow)])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_lowers_is_refused(fault, chip):
    call, message = FAULTS[fault]
    assert "tpu_custom_call" in lower_for(chip, *call())
    with pytest.raises(MosaicRefusalError, match=message):
        lay_out(chip, *call())


def test_a_copy_of_whole_tiles_is_accepted():
    assert lay_out("v5e", *copying(lambda ref, i: ref.at[pl.ds(8 * i, 8)], (64, 256), (8, 256)))
