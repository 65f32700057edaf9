"""Rows in batches of like length, padded to a few shapes so that little compiles."""

import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxq.kernels.backends.mesh import devices_along, partition
from jaxq.training.backpropagation import Example
from jaxq.training.finetuning.rows import Sample

_SHORTEST = 32
# The most tokens on each replica at once. A larger batch uses gradient accumulation.
_TOKENS_A_PASS = 1024


def shuffled_batches(samples: Sequence[Sample], batch: int, seed: int) -> Iterator[Sequence[Sample]]:
    """Epoch after epoch, without end."""
    generator = np.random.default_rng(seed)
    while True:
        order = generator.permutation(len(samples)).tolist()
        batches = sorted_batches([samples[index] for index in order], batch)
        yield from (batches[index] for index in generator.permutation(len(batches)))


def sorted_batches(samples: Sequence[Sample], batch: int) -> list[Sequence[Sample]]:
    return list(itertools.batched(sorted(samples, key=_padded_length), batch))


def passes(samples: Sequence[Sample], batch: int, weight: float, mesh: Mesh | None) -> list[Example]:
    """A batch's examples, in which each learned token has this `weight`. A token's target is the next one.

    A sample's rows are adjacent in one example.
    """
    length, replicas = max(map(_padded_length, samples)), devices_along(mesh, "batch")
    rows, each = [row for sample in samples for row in sample.rows], len(samples[0].rows)
    size = replicas * each * min(batch // replicas, max(_TOKENS_A_PASS // (each * length), 1))
    examples = []
    for part in itertools.batched(rows, size):
        ids, weights = np.zeros((size, length + 1), np.int32), np.zeros((size, length + 1), np.float32)
        for index, row in enumerate(part):
            ids[index, : len(row.ids)], weights[index, : len(row.ids)] = row.ids, weight * row.is_learned
        divided = mesh and NamedSharding(mesh, partition(mesh, ["batch"], ids.shape))
        examples.append(Example(jax.device_put(ids[:, :-1], divided), weights[:, 1:], ids[:, 1:].ravel()))
    return examples


def _padded_length(sample: Sample) -> int:
    """The length of its longest inputs, rounded up to a power of two or three quarters of one."""
    inputs = max(_SHORTEST, *(len(row.ids) - 1 for row in sample.rows))
    power = 1 << (inputs - 1).bit_length()
    return power if 4 * inputs > 3 * power else 3 * power // 4
