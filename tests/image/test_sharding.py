"""Image pipelines divided over CPU devices. `benchmarks/image_sharding.py` tries every pair."""

import pytest

from tests.image import sharded

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("flux", "data=2,sequence=2,tensor=2"),
        pytest.param("canter", "sequence=2,tensor=2", marks=pytest.mark.slow),
        pytest.param("qwen-image-edit", "sequence=2,tensor=2", marks=pytest.mark.slow),
    ],
)
def test_a_sharded_picture_is_the_unsharded(name, mesh):
    results = sharded.latent_and_pixels(name, sharded.load(name, mesh))
    assert max(sharded.distances(name, results)) < 1e-5
