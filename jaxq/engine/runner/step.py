"""A step: one flat batch of tokens, and its way to the device in a single upload."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.engine.runner.buckets import round_up
from jaxq.engine.runner.cache_plan import CachePlan
from jaxq.engine.runner.picture_inputs import StepPictures, mrope_shift, step_pictures
from jaxq.engine.sampling.sampler import Sampler, SamplingInputs, sampler_for
from jaxq.engine.scheduler.sequence import Span


class Drafting(NamedTuple):
    """What the device needs to draft a step's tokens itself, and to go on from a step that is unverified."""

    entries: np.ndarray  # [sequences]: each one's place in the step before.
    first_tokens: np.ndarray  # Likewise. It is negative if that step is still choosing it.
    first_rows: np.ndarray  # Likewise: where its rows begin in `sampling`.
    sampling: np.ndarray  # As a step's, with rows for the unverified tokens too.


class Guessing(NamedTuple):
    """The head guesses so many tokens, for sequences that are padded to so many `rows`."""

    rows: int
    sampler: Sampler
    length: int


class Step(NamedTuple):
    """The sequences lie back to back along `tokens`. Shapes are padded to the buckets.

    A negative token `-1 - row` stands for the one that the step before chose in that row. `scored` names the
    tokens whose logits are computed, one for each row; nothing ties a sequence to a single row. With no
    `sampler`, tokens are chosen later, once the logits have been adjusted.
    """

    decoding: bool  # Whether token `i`, sequence `i` and row `i` all belong together.
    sampler: Sampler | None
    tokens: np.ndarray  # [tokens]
    starts: np.ndarray  # [sequences]
    counts: np.ndarray  # likewise
    adapters: np.ndarray  # likewise
    scored: np.ndarray  # [rows]
    sampling: np.ndarray  # float32 [fields of SamplingInputs, rows]
    table_lengths: np.ndarray  # [groups, sequences]
    table_entries: np.ndarray  # All the page tables end to end, without their padding.
    position_shifts: np.ndarray | None = None  # [sequences]: after a picture, M-RoPE's positions lag behind.
    pictures: StepPictures | None = None
    verifying: bool = False  # Whether it has drafts. Every token is then scored, and leaves its own state.
    drafting: Drafting | None = None  # These two are set if a multi-token head makes those drafts.
    guessing: Guessing | None = None


class StepShape(NamedTuple):
    """All that tells one compiled step from another."""

    decoding: bool
    tokens: int
    sequences: int
    table_widths: tuple[int, ...]


class StepInputs(NamedTuple):
    """The parts of the upload. The first three have a value for each token."""

    tokens: Any
    positions: Any
    adapters: Any
    starts: Any
    counts: Any
    scored: Any
    sampling: Any
    tables: Sequence[Any]


def blank_step(plan: CachePlan, tokens: int, rows: int, decoding: bool) -> Step:
    """A step of padding alone, which leaves the cache as it is."""
    sequences = min(tokens, plan.buckets.rows[-1])
    return Step(
        decoding=decoding,
        sampler=None,
        tokens=np.zeros(tokens, np.int32),
        starts=np.zeros(sequences, np.int32),
        counts=np.zeros(sequences, np.int32),
        adapters=np.zeros(sequences, np.int32),
        scored=np.zeros(rows, np.int32),
        sampling=np.zeros((len(SamplingInputs._fields), rows), np.float32),
        table_lengths=np.zeros((len(plan.groups), sequences), np.int32),
        table_entries=np.zeros(0, np.int32),
    )


def with_blank_drafting(plan: CachePlan, step: Step, rows: int, length: int) -> Step:
    """The verifying `step`, with all of its tokens left for the device to fill in."""
    assert step.sampler
    entries, first_tokens, first_rows = np.zeros((3, len(step.counts)), np.int32)
    sampling = np.zeros((len(step.sampling), 2 * plan.buckets.draft_rows), np.float32)
    return step._replace(
        tokens=-1 - np.arange(len(step.tokens), dtype=np.int32),
        drafting=Drafting(entries, first_tokens, first_rows, sampling),
        guessing=Guessing(rows, step.sampler, length),
    )


def sampling_array(rows: Sequence[bytes]) -> np.ndarray:
    """`[fields of SamplingInputs, rows]`."""
    return np.frombuffer(b"".join(rows), np.float32).reshape(-1, len(SamplingInputs._fields)).T


def build_step(
    plan: CachePlan,
    spans: list[Span],
    sampling: Sequence[bytes],
    *,
    verifying: bool = False,
    may_decode: bool = True,
) -> Step:
    """The step for `spans`. `sampling` has each row's `SamplingInputs`.

    The rows belong to the last tokens of the first spans, or if it is `verifying` to every token.
    """
    buckets, counts = plan.buckets, [stop - start for _, start, stop in spans]
    pictured = [span for span in spans if span.sequence.pictures]
    has_pictures = any(sequence.pictures_in(start, stop) for sequence, start, stop in pictured)
    if may_decode and not has_pictures and sum(counts) == len(counts):
        rows = round_up(len(counts), buckets.rows)
        step = blank_step(plan, rows, rows, decoding=True)
    else:
        rows = round_up(len(sampling), buckets.rows) if sampling else 0
        step = blank_step(plan, round_up(sum(counts), buckets.all_tokens), rows, decoding=False)
    tokens: list[int] = []
    for sequence, start, stop in spans:
        if sequence.pending_row is not None:
            tokens.append(-1 - sequence.pending_row)
        else:
            tokens += (
                sequence.tokens_and_draft(start, stop) if sequence.draft else sequence.tokens[start:stop]
            )
    step.tokens[: len(tokens)] = tokens
    step.starts[: len(spans)] = [span.start for span in spans]
    step.counts[: len(spans)] = counts
    step.adapters[: len(spans)] = [span.sequence.adapter for span in spans]
    scored = np.arange(sum(counts)) if verifying else np.cumsum(counts[: len(sampling)]) - 1
    step.scored[: len(scored)] = scored
    step.sampling[:, : len(sampling)] = sampling_array(sampling)
    entries = []
    for group, lengths in enumerate(step.table_lengths):
        tables = [span.sequence.tables[group].entries for span in spans]
        lengths[: len(tables)] = list(map(len, tables))
        entries += tables
    if has_pictures:
        step = step._replace(pictures=step_pictures(plan.config, spans, len(step.tokens)))
    elif pictured and plan.config.mrope_section:
        shifts = np.zeros_like(step.starts)
        shifts[: len(spans)] = [mrope_shift(span.sequence.pictures, span.start) for span in spans]
        step = step._replace(position_shifts=shifts)
    return step._replace(
        sampler=sampler_for(step.sampling, buckets.on_accelerator),
        table_entries=np.frombuffer(b"".join(entries), np.int32),
        verifying=verifying,
    )


def pack(step: Step, table_widths: tuple[int, ...]) -> tuple[np.ndarray, StepShape]:
    """The step as one int32 array."""
    shape = StepShape(step.decoding, len(step.tokens), len(step.counts), table_widths)
    packed_inputs = np.zeros(sum(map(math.prod, _part_shapes(shape))), np.int32)
    inputs = split(packed_inputs, shape)
    inputs.tokens[:], inputs.starts[:], inputs.counts[:] = step.tokens, step.starts, step.counts
    inputs.scored[:, : len(step.scored)] = step.scored
    positions = step.starts if step.position_shifts is None else step.starts + step.position_shifts
    if step.decoding:
        inputs.positions[:], inputs.adapters[:] = positions, step.adapters
        inputs.sampling[:] = step.sampling.view(np.int32)
    else:
        shifts = np.repeat(positions - (step.counts.cumsum() - step.counts), step.counts)
        inputs.positions[:, : len(shifts)] = shifts + np.arange(len(shifts))
        inputs.adapters[:, : len(shifts)] = np.repeat(step.adapters, step.counts)
    done = 0
    for table, lengths in zip(inputs.tables, step.table_lengths, strict=True):
        longest, end = lengths.max(), done + lengths.sum()
        table[:, :longest][np.arange(longest) < lengths[:, None]] = step.table_entries[done:end]
        done = end
    return packed_inputs, shape


def unpack(packed_inputs: jax.Array, shape: StepShape) -> StepInputs:
    inputs = split(packed_inputs, shape)
    sampling = jax.lax.bitcast_convert_type(inputs.sampling, jnp.float32)
    return inputs._replace(sampling=SamplingInputs(*sampling))


def _part_shapes(shape: StepShape) -> list[tuple[int, int]]:
    """A model takes a step's tokens as a batch of one row."""
    by_token, by_sequence = (1, shape.tokens), (1, shape.sequences)
    sampling = (len(SamplingInputs._fields), shape.sequences)
    tables = [(shape.sequences, width) for width in shape.table_widths]
    return [by_token, by_token, by_token, by_sequence, by_sequence, by_sequence, sampling, *tables]


def split(packed_inputs: Any, shape: StepShape) -> StepInputs:
    """Views of `packed_inputs`, on the host or the device."""
    parts, start = [], 0
    for rows, columns in _part_shapes(shape):
        parts.append(packed_inputs[start : start + rows * columns].reshape(rows, columns))
        start += rows * columns
    tokens, positions, adapters, starts, counts, scored, sampling, *tables = parts
    return StepInputs(tokens, positions, adapters, starts, counts, scored, sampling, tables)


def join(inputs: StepInputs) -> jax.Array:
    """The inverse of `split`, on the device."""
    return jnp.concatenate([part.ravel() for part in jax.tree.leaves(inputs)])
