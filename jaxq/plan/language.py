"""A language model's largest steps, through the engine's own runner."""

from functools import partial

from jaxq.engine.kv_cache import described_caches, plan_cache
from jaxq.engine.runner import Runner
from jaxq.formats import Checkpoint
from jaxq.plan.compiler import StepCompiler
from jaxq.plan.targets import Target
from jaxq.plan.workload import Workload
from jaxq.runtime import weights
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.placement import bytes_per_device
from jaxq.text.loading import default_mesh, prepare


def workload(checkpoint: Checkpoint, options: LoadOptions, target: Target) -> Workload:
    config, options = checkpoint.config, options.on_devices(default_mesh, target.devices)
    module, tensors = prepare(checkpoint, options)
    weights.describe(module, tensors, options)
    held = bytes_per_device(module)
    plan = plan_cache(config, options, target.memory - held, checkpoint.path)
    caches = described_caches(config, plan)

    def step(decoding: bool, compiler: StepCompiler) -> None:
        runner = Runner(module, plan, [], launch=compiler)
        most_rows, most_tokens = map(max, zip(*runner.step_shapes, strict=True))
        shape = (most_rows, 1) if decoding else (1, most_tokens)
        runner.compute(runner.blank_step(*shape)._replace(wants_last=True, wants_all=not decoding), caches)

    assert options.mesh
    return Workload(
        mesh=options.mesh,
        weights=module,
        cache=caches,
        steps={"prefill": partial(step, False), "decode": partial(step, True)},
        bytes_read=held - (0 if config.tie_word_embeddings else bytes_per_device(module.model.embed_tokens)),
        unit="tokens",
        settings={"context": plan.context},
    )
