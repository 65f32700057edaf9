"""A language model's largest steps, through the engine's own runner."""

from functools import partial

from jaxq.formats import Checkpoint
from jaxq.loading import weights
from jaxq.loading.options import LoadOptions
from jaxq.loading.placement import bytes_per_device
from jaxq.plan.compiler import StepCompiler
from jaxq.plan.targets import Target
from jaxq.plan.workload import Workload
from jaxq.text.cache import described_caches, plan_cache
from jaxq.text.loading import default_mesh, prepare
from jaxq.text.runner import Runner


def workload(checkpoint: Checkpoint, options: LoadOptions, target: Target) -> Workload:
    config, options = checkpoint.config, options.on_devices(default_mesh, target.devices)
    module, tensors = prepare(checkpoint, options)
    weights.describe(module, tensors, options)
    held = bytes_per_device(module)
    plan = plan_cache(config, options, target.memory - held, checkpoint.path)
    caches = described_caches(config, plan)

    def step(decoding: bool, compiler: StepCompiler) -> None:
        runner = Runner(module, plan, [], launch=compiler)
        shape = max(runner.step_shapes, key=lambda shape: shape[not decoding])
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
