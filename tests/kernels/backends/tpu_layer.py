"""Counts what one layer of Bonsai-8B adds to a decoding step that is lowered for a TPU. Nothing is compiled.

python -m tests.kernels.backends.tpu_layer
"""

import re
from collections import Counter
from unittest import mock

import jax
from jaxlib.mlir.passmanager import PassManager

from jaxq import sources
from jaxq.engine.runner.dry_run import dry_run
from jaxq.engine.runner.step import blank_step
from jaxq.kernels.backends import dispatch
from jaxq.runtime import weights
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.random_weights import named_config
from jaxq.text.loading import plan_alone, prepare
from tests.kernels.backends.tpu_harness import as_on

FUSED = frozenset({"fused_matmul", "fused_attention"})


def operations_of_a_layer(chip, without=frozenset()):
    """StableHLO's operations by name. Those that all layers repeat are merged first, as XLA does."""
    with as_on(chip), dispatch.assume_device(chip), dispatch.without_kernels(without):
        return _operations(layers=2) - _operations(layers=1)


def _operations(layers):
    table, options, counts = named_config("bonsai-8b"), LoadOptions(max_batch=1, context=4096), Counter()
    table = table | {"config": table["config"] | {"num_hidden_layers": layers}}
    with mock.patch("jaxq.text.loading.named_config", lambda name: table):
        module, tensors = prepare(sources.open_source("random:bonsai-8b", options), options)
    weights.describe(module, tensors, options)
    plan = plan_alone(module, options, 2**33, "bonsai-8b")

    def launch(program, *arguments, **static):
        with jax.disable_jit():  # Inner functions would be lowered once, for all layers.
            traced = program.trace(*arguments, **static)
        lowered = traced.lower(lowering_platforms=("tpu",))
        code = lowered.compiler_ir()
        PassManager.parse("builtin.module(cse)", code.context).run(code.operation)
        counts.update(re.findall(r'= "?stablehlo\.(?!constant)(\w+)', str(code)))
        return lowered.out_info

    dry_run(module, plan, [blank_step(plan, 1, 1, decoding=True)], launch)
    return counts


if __name__ == "__main__":
    for label, without in (("unfused", FUSED), ("fused", frozenset())):
        counts = operations_of_a_layer("v5e", without)
        print(f"{label}: {counts.total()} operations: {dict(counts.most_common())}")
