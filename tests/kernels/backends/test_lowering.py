"""Each kernel gets through Pallas's half of the compilation, at Bonsai-8B's and FLUX.1's sizes.

This needs no compiler, so `.ci/run` also runs it on the oldest JAX that jaxq allows.
"""

import re
from functools import partial

import jax
import pytest

from jaxq.kernels.backends import chips, dispatch, jax_internals
from tests.kernels.backends import tpu_cases as cases
from tests.kernels.backends.tpu_cases import BONSAI_HEADS, FLUX_HEADS
from tests.kernels.backends.tpu_harness import lower_for

pytestmark = pytest.mark.heavy

CALLS = {
    "1-bit decoding": partial(cases.typed_matmul, "q1_0", 1),
    "q4_k prefill": partial(cases.typed_matmul, "q4_k", 512),
    "experts": partial(cases.experts, "mxfp4", 1),
    "paged decoding": partial(cases.paged, "bfloat16", 16, 1, writes=True),
    "paged int8 prompt": partial(cases.paged, "int8", 2, 512, "int8"),
    "delta rule": cases.delta_rule,
}
# Cards other than Hopper leave these to XLA.
NOT_FOR_MMA = {
    "int8 projection": partial(cases.projection, 4608, 3072, 9216),
    "int8 flash": partial(cases.flash, "int8", FLUX_HEADS, 4608),
    "fp8 causal flash": partial(cases.flash, "fp8", BONSAI_HEADS, 4096, True),
}


@pytest.mark.parametrize("call", CALLS | NOT_FOR_MMA)
def test_it_lowers_to_a_tpu_kernel(call):
    with dispatch.assume_device("v6e"):
        arguments = (CALLS | NOT_FOR_MMA)[call]()
    assert "tpu_custom_call" in lower_for("v6e", *arguments)


@pytest.mark.parametrize(
    ("kernel", "call"),
    [
        ("fused_matmul", partial(cases.fused, ["q1_0"] * 2, 1, (12288, 12288), gating="silu")),
        ("fused_attention", partial(cases.fused_decoding, "int8", 20, window=128)),
    ],
)
def test_it_lowers_to_one_fused_tpu_kernel(kernel, call):
    with dispatch.assume_device("v6e"):
        arguments = call()
    assert re.findall(r'kernel_name = "(\w+)"', lower_for("v6e", *arguments)) == [kernel]


@pytest.mark.parametrize(
    ("chip", "call"), [*(("h100", call) for call in CALLS | NOT_FOR_MMA), *(("a100", call) for call in CALLS)]
)
def test_it_lowers_to_a_gpu_kernel(chip, call):
    with dispatch.assume_device(chip), jax_internals.lowering_for_gpu(chips.named(chip).compute_capability):
        function, *arguments = (CALLS | NOT_FOR_MMA)[call]()
        lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()


@pytest.mark.parametrize(
    ("kernel", "call"),
    [
        ("fused_matmul", partial(cases.fused, ["q4_0"] * 2, 1, (12288, 12288), gating="silu")),
        ("fused_attention", partial(cases.fused_decoding, "int8", 8, heads=(8, 8, 64), window=512)),
    ],
)
def test_it_lowers_to_a_fused_gpu_kernel(kernel, call):
    with dispatch.assume_device("h100"), dispatch.recording() as chosen:
        function, *arguments = call()
        lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert chosen[kernel] == {"gpu"} and "mosaic_gpu" in lowered.as_text()
