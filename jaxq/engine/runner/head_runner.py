"""The device's side of drafting with a multi-token head: its cache, and what one step leaves to the next."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxq.engine.runner import head_programs
from jaxq.engine.runner.cache_plan import CachePlan
from jaxq.engine.runner.programs import Hidden
from jaxq.engine.runner.step import Step, StepShape
from jaxq.kernels.paged_attention import Sequences
from jaxq.models.language.blocks import Context
from jaxq.models.language.decoder import Decoder
from jaxq.models.language.multi_token_head import MultiTokenHead
from jaxq.runtime.distributed.replicas import viewed_on


class Follow(NamedTuple):
    """Runs the head over the last step, once its tokens are chosen.

    `tokens` has the one after each of the step's. A negative one stands for a choice, as in a `Step`.
    """

    tokens: np.ndarray


class HeadRunner:
    """It belongs to a `Runner`, which lends it the ways to compile a program. Nothing here waits."""

    def __init__(self, module: MultiTokenHead, plan: CachePlan, suppressed: tuple[int, ...]) -> None:
        self.module, self._plan, self._suppressed = module, plan, suppressed
        recurrent = (index for index, group in enumerate(plan.groups) if group.is_recurrent)
        self._groups = plan.group_of(plan.head_spec), next(recurrent, None)
        self.cache: Any = None
        self._carry: head_programs.Carry | None = None

    def bind(self, decoder: Decoder, bind: Callable[..., Any], make_callable: Callable[..., Any]) -> None:
        """`decoder` needs no blocks."""
        modules = decoder, viewed_on(self.module, self._plan.mesh)
        self._settle = make_callable(head_programs.settle, "settle")
        self._guess = bind(head_programs.guess, decoder)
        self._extend, self._follow = bind(head_programs.extend, modules), bind(head_programs.follow, modules)

    def draft(self, step: Step, packed_inputs: np.ndarray, shape: StepShape) -> tuple[Any, Any, Any]:
        """The step's inputs, its rows' `sampling` and its tokens, all on the device."""
        assert step.drafting and step.guessing
        inputs, sampling, tokens, states, places = self._settle(
            packed_inputs, step.drafting, self._carry, shape=shape, rows=len(step.scored), groups=self._groups
        )
        rows, sampler, length = step.guessing
        for depth in np.arange(length, dtype=np.int32):
            tokens = self._guess(
                tokens, states, places, depth, rows=rows, sampler=sampler, suppressed=self._suppressed
            )
            if depth + 1 < length:
                states, self.cache = self._extend(self.cache, tokens, states, places, depth, rows=rows)
        return inputs, sampling, tokens

    def remember(self, context: Context, sequences: Sequence[Sequences]) -> None:
        """Keeps what the blocks of a step read, for `follow`."""
        self._context = context
        self._sequences = tuple(None if group is None else sequences[group] for group in self._groups)

    def follow(self, command: Follow, x: Hidden, chosen: Any, drafts: Any) -> None:
        self._carry, self.cache = self._follow(
            self.cache, x, self._context, self._sequences, command.tokens, chosen, drafts
        )
