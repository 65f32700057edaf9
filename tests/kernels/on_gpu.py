"""Runs the GPU kernels' tests on a real card, in place of the interpreter. Arguments go to pytest.

python -m tests.kernels.on_gpu
"""

import sys
from pathlib import Path

import pytest

from jaxq.kernels.backends import dispatch

SUITES = (
    *("matmul", "matmul_gpu", "matmul_types", "grouped_accelerators", "qattention"),
    *("attention", "attention_gpu", "paged_attention", "paged_accelerators", "delta_rule"),
    *("fused_matmul_gpu", "fused_attention_gpu"),
)
SELECTION = "(gpu or mma or h100 or rtx4090) and not (compiles or lowers or the_interpreter or loop_is)"

if __name__ == "__main__":
    # This starts JAX on the card, before conftest.py can keep it to the CPU.
    if not dispatch.target_chip().has("wgmma"):
        sys.exit(
            f"JAX's device is {dispatch.target_device_kind()!r}: the tests need a Hopper GPU and jax[cuda13]"
        )
    files = [str(next(Path(__file__).parent.rglob(f"test_{suite}.py"))) for suite in SUITES]
    # Workers would start on the CPU, and pass in the interpreter.
    sys.exit(pytest.main([*files, "-m", "not tpu_compile", "-k", SELECTION, *sys.argv[1:], "-n", "0"]))
