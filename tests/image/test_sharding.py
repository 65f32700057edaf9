"""Image pipelines divided over CPU devices."""

import itertools

import pytest

from tests.image import sharded

MESHES = ("tensor=2", "sequence=4", "data=2,sequence=2,tensor=2")
CASES = [
    pytest.param(*case, marks=pytest.mark.heavy if case == ("flux", MESHES[-1]) else pytest.mark.slow)
    for case in itertools.product(sharded.PIPELINES, MESHES)
]


@pytest.mark.parametrize(("name", "mesh"), CASES)
def test_a_sharded_picture_is_the_unsharded(name, mesh):
    results = sharded.latent_and_pixels(name, sharded.load(name, mesh))
    assert max(sharded.distances(name, results)) < 1e-5
