import pytest

from tests.kernels.quick import compiled_quickly


@pytest.fixture(autouse=True, scope="module")
def tiny_programs():
    """Compiling them takes far longer than running them."""
    with compiled_quickly():
        yield
