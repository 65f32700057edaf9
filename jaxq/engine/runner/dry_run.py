"""The runner's programs, traced or compiled but not run. Neither weights nor cache need exist."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxq.engine.executor import Executor
from jaxq.engine.runner.cache_plan import CachePlan
from jaxq.engine.runner.runner import Runner
from jaxq.engine.runner.step import Step
from jaxq.engine.runner.warm_up import every_step, exercise, largest_step, run_blank, verifying_steps
from jaxq.models.language.decoder import Decoder
from jaxq.models.language.multi_token_head import MultiTokenHead
from jaxq.runtime.distributed.replicas import replica_meshes


def dry_run(
    module: Decoder,
    plan: CachePlan,
    steps: Iterable[Step],
    launch: Callable[..., Any],
    head: MultiTokenHead | None = None,
) -> None:
    """Calls `launch` with each program of `steps` and its arguments. It gives descriptions of the results."""
    if plan.mesh:  # Replicas run the same programs, so one stands for all: this host's, if it has one.
        meshes = replica_meshes(plan.mesh)
        plan = dataclasses.replace(
            plan, mesh=next((mesh for mesh in meshes if mesh.local_devices), meshes[0])
        )
    runner = Runner(module, plan, [], launch, head=head)
    runner.describe_cache()
    for step in steps:
        if step.decoding:
            run_blank(Executor(runner), step)
        else:
            exercise(Executor(runner), step)


def trace_every_step(module: Decoder, plan: CachePlan, head: MultiTokenHead | None = None) -> None:
    """Meets every call of a kernel that the engine can make."""
    steps = {
        (step.decoding, step.verifying, step.tokens.shape, step.scored.shape): step
        for step in every_step(plan) + verifying_steps(plan, head is not None)
    }

    def launch(program: Any, *arguments: Any, **static: Any) -> Any:
        return program.eval_shape(*arguments, **static)

    dry_run(module, plan, steps.values(), launch, head)


def temporary_bytes(module: Decoder, plan: CachePlan) -> int:
    """The most that any one program adds on each device, by the compiler's own count."""
    sizes = []

    def launch(program: Any, *arguments: Any, **static: Any) -> Any:
        compiled = program.lower(*arguments, **static).compile()
        sizes.append(added_bytes(compiled))
        return abstract_results(compiled)

    # The largest step with prompts has a full batch's rows too, so no decoding step needs more.
    dry_run(module, plan, [largest_step(plan, decoding=False)], launch)
    return max(sizes)


def added_bytes(compiled: Any) -> int:
    """A program's temporaries, and those of its results that do not take an argument's place."""
    memory = compiled.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


def abstract_results(compiled: Any) -> Any:
    return jax.tree.map(
        lambda out, sharding: jax.ShapeDtypeStruct(out.shape, out.dtype, sharding=sharding),
        compiled.out_info,
        compiled.output_shardings,
    )
