"""Commands that between them compile every program that a request can need."""

from collections.abc import Callable
from functools import partial

import numpy as np

from jaxq.engine.executor import Executor
from jaxq.engine.runner.buckets import round_up
from jaxq.engine.runner.cache_plan import CachePlan
from jaxq.engine.runner.head_runner import Follow
from jaxq.engine.runner.picture_inputs import blank_pictures
from jaxq.engine.runner.runner import Outputs, Readout, Sample
from jaxq.engine.runner.step import Step, blank_step, with_blank_drafting
from jaxq.engine.sampling.adjustments import AdjustmentBuilder, token_bits
from jaxq.engine.sampling.sampler import ACCELERATOR_SAMPLERS, Sampler

_SHORT_PROMPT = 32
# A head drafts from a request's first tokens on, at first in steps of up to this many.
_FIRST_DRAFT_ROWS = 8

WarmUps = list[Callable[[], None]]


def warm_ups(executor: Executor) -> tuple[WarmUps, WarmUps]:
    """What one plain request needs, and all the rest."""

    def alone(step: Step) -> None:
        executor.fetch(run_blank(executor, step).tokens)

    def with_all_that_follows(step: Step) -> None:
        executor.fetch(exercise(executor, step).tokens)

    steps, buckets = every_step(executor.runner.plan), executor.runner.plan.buckets
    # Running a large step takes as long as a large prompt, and a first request may not need it.
    first_sizes = {(True, buckets.rows[0]), (False, round_up(_SHORT_PROMPT, buckets.tokens))}
    usual = {key: step for step in steps if (key := (step.decoding, len(step.tokens))) in first_sizes}
    verifying = verifying_steps(executor.runner.plan, executor.runner.head is not None)
    drafting = {len(s.scored): s for s in verifying if s.drafting and len(s.scored) <= _FIRST_DRAFT_ROWS}
    return [partial(alone, step) for step in (*usual.values(), *drafting.values())], [
        partial(with_all_that_follows, s) for s in steps + picture_steps(executor.runner.plan) + verifying
    ]


def run_blank(executor: Executor, step: Step) -> Outputs:
    """Runs a blank step, and any head after it."""
    plan = executor.runner.plan
    if step.drafting:  # It goes on from a step before.
        run_blank(executor, blank_step(plan, plan.buckets.rows[0], plan.buckets.rows[0], decoding=True))
    outputs = executor.run(step)
    if executor.runner.head:
        executor.run(Follow(step.tokens))
    return outputs


def exercise(executor: Executor, step: Step) -> Outputs:
    """Runs a blank step, and all that can follow it."""
    runner, run = executor.runner, executor.run
    run_blank(executor, step)
    if not step.decoding and not step.verifying:
        tokens = np.zeros(runner.readout_size(step), np.int32)
        run(Readout("hidden", tokens))
        executor.score(run(Readout("logits", tokens)).values, tokens)
    builder = AdjustmentBuilder(runner.vocab_size)
    builder.add_bias(0, [0], 0)
    builder.allow_only(0, token_bits([0], runner.vocab_size))
    assert step.sampler
    outputs = run(Sample(step.sampler, True, step.sampling, builder.build()))
    executor.score(outputs.values, outputs.tokens)
    return outputs


def largest_step(plan: CachePlan, decoding: bool) -> Step:
    """The step with prompts has the costliest sampler, and the other the quickest to compile."""
    buckets, samplers = plan.buckets, _samplers(plan)
    tokens, sampler = (buckets.rows[-1], samplers[0]) if decoding else (buckets.token_budget, samplers[-1])
    return blank_step(plan, tokens, buckets.rows[-1], decoding)._replace(sampler=sampler)


def every_step(plan: CachePlan) -> list[Step]:
    buckets, samplers = plan.buckets, _samplers(plan)
    # The first step comes twice, since a fresh cache may be placed otherwise than one that a step gave back.
    shapes = [
        (rows, rows, True, sampler) for rows in (buckets.rows[0], *buckets.rows) for sampler in samplers
    ]
    shapes += [(tokens, buckets.rows[0], False, samplers[0]) for tokens in buckets.tokens]
    if buckets.on_accelerator:  # There, decoding does not share its output layer with prompts.
        shapes += [(round_up(rows, buckets.tokens), rows, False, samplers[0]) for rows in buckets.rows[1:]]
    return [
        blank_step(plan, tokens, rows, decoding)._replace(sampler=sampler)
        for tokens, rows, decoding, sampler in shapes
    ]


def verifying_steps(plan: CachePlan, has_head: bool) -> list[Step]:
    """One for each number of rows that drafts can fill. Between them they draft for each size of batch."""
    buckets = plan.buckets
    steps = [
        blank_step(plan, round_up(rows, buckets.tokens), rows, False)._replace(
            sampler=sampler, verifying=True
        )
        for rows in buckets.rows
        if plan.verifies_drafts and rows <= buckets.draft_rows
        for sampler in _samplers(plan)
    ]
    if not has_head:
        return steps
    most_sequences = round_up(buckets.draft_rows // 2, buckets.rows)
    return [with_blank_drafting(plan, step, min(len(step.scored), most_sequences), 2) for step in steps]


def picture_steps(plan: CachePlan) -> list[Step]:
    """One of each size, if the model takes pictures."""
    sizes, sampler = (
        plan.buckets.all_tokens if plan.config.vectors_per_picture_token else (),
        _samplers(plan)[0],
    )
    steps = [blank_step(plan, tokens, plan.buckets.rows[0], decoding=False) for tokens in sizes]
    return [
        step._replace(sampler=sampler, pictures=blank_pictures(plan.config, len(step.tokens)))
        for step in steps
    ]


def _samplers(plan: CachePlan) -> tuple[Sampler, ...]:
    return ACCELERATOR_SAMPLERS if plan.buckets.on_accelerator else ("by_row",)
