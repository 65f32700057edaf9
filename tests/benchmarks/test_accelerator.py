"""The H100 benchmark, with no H100: at tiny sizes, through the interpreter."""

import math

import pytest

from benchmarks import h100
from benchmarks.rows import table

KERNELS, MODELS = ("h100-matmul", "h100-int4", "h100-attention"), ("h100-decode", "h100-flux-int8")


def test_without_the_card_every_row_is_not_measured():
    rows = [row for group in h100.GROUPS.values() for row in group(False)]
    assert table(rows).count("not measured") == len({row.name for row in rows}) == 13


# The two FLUX groups differ only in a precision, and the other groups cover fp8.
@pytest.mark.parametrize(
    "group", [*KERNELS, *(pytest.param(name, marks=pytest.mark.slow) for name in MODELS)]
)
def test_a_group_checks_and_times_its_rows(group):
    for row in h100.GROUPS[group](True):
        assert 0 < row.jaxq < math.inf and row.share > 0
        assert row.ratio or row.peer_name == "PyTorch int4"


@pytest.mark.parametrize("factor", [1.1, math.nan])
def test_a_wrong_kernel_is_not_timed(factor, monkeypatch):
    def wrong(x, weight, **_):
        return x @ weight.unpack(x.dtype).T * factor

    monkeypatch.setattr(h100, "quantized_matmul", wrong)
    with pytest.raises(RuntimeError, match="jaxq is wrong"):
        h100.GROUPS["h100-int4"](True)
