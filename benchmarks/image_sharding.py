"""Each tiny image pipeline on 2, 4 and 8 CPU devices must be within 1e-5 of itself on one, in float32.

python -m benchmarks.image_sharding [--pipeline NAME] [--mesh SIZES]
"""

import argparse
import itertools
import sys

import tests.conftest  # noqa: F401 (makes eight CPU devices, before JAX is imported)
from tests.image import sharded
from tests.kernels.quick import compiled_quickly

LIMIT = 1e-5
MESHES = ("tensor=2", "sequence=4", "data=2,sequence=2,tensor=2")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pipeline", choices=sharded.PIPELINES, action="append")
    parser.add_argument("--mesh", action="append")
    given, worst = parser.parse_args(), 0.0
    for name, mesh in itertools.product(given.pipeline or sharded.PIPELINES, given.mesh or MESHES):
        latent, pixels = sharded.distances(name, sharded.latent_and_pixels(name, sharded.load(name, mesh)))
        print(f"{name:16} {mesh:28} latent {latent:.1e}  pixels {pixels:.1e}", flush=True)
        worst = max(worst, latent, pixels)
    if not worst < LIMIT:
        sys.exit(f"missed: {worst:.1e} is not below {LIMIT:.0e}")


if __name__ == "__main__":
    with compiled_quickly():
        main()
