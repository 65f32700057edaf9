"""The workload of a language model: its largest steps, traced by the engine's own runner."""

from functools import partial

import jax
from jax.sharding import Mesh

from jaxq.engine.runner.dry_run import dry_run
from jaxq.engine.runner.warm_up import largest_step
from jaxq.errors import JaxqError
from jaxq.formats import Checkpoint
from jaxq.media.vision import Vision
from jaxq.models.language.decoder import Decoder
from jaxq.models.language.experts import MoeConfig
from jaxq.models.layers.basic import Embedding, ExpertLinear
from jaxq.models.parameters import named_modules
from jaxq.models.vision.tower import Tower
from jaxq.plan.compiler import StepCompiler
from jaxq.plan.targets import Target
from jaxq.plan.workload import Workload
from jaxq.runtime import weights
from jaxq.runtime.distributed.meshes import tensor_within_a_slice
from jaxq.runtime.distributed.replicas import replica_meshes
from jaxq.runtime.options import MTP, NGRAM, LoadOptions
from jaxq.runtime.placement import bytes_per_device
from jaxq.text.loading import default_mesh, open_adapters, plan_alone, prepare

# A tower is compiled for a picture of about this many tokens, which is a screenshot's size.
_PICTURE_TOKENS = 1024


def workload(checkpoint: Checkpoint, options: LoadOptions, target: Target) -> Workload:
    if options.speculate == MTP:
        raise JaxqError(
            "a plan leaves the multi-token head out, which is one more layer: drop --speculate mtp"
        )
    if options.speculate not in (None, NGRAM):
        raise JaxqError(
            f"a plan is for one model: leave --speculate out, and plan {options.speculate} by itself"
        )
    options = options.on_devices(
        lambda count: tensor_within_a_slice(default_mesh(count), target.slice_size), target.devices
    )
    module, tensors = prepare(checkpoint, options)
    weights.describe(module, tensors, options)
    unread, module = _unread_bytes(module), open_adapters(checkpoint, options).applied(module)
    held, (tower, notes) = bytes_per_device(module), _tower(checkpoint, options, target)
    plan = plan_alone(module, options, target.memory - held - bytes_per_device(tower), checkpoint.path)

    def step(decoding: bool, compiler: StepCompiler) -> None:
        dry_run(module, plan, [largest_step(plan, decoding)], compiler)

    def picture(compiler: StepCompiler) -> None:
        assert tower
        with jax.sharding.use_abstract_mesh(_first_device(target).abstract_mesh):
            list(tower.pieces(tower.described_cells(tower.config.bucket(_PICTURE_TOKENS)), compiler))

    assert options.mesh
    return Workload(
        mesh=options.mesh,
        step_mesh=replica_meshes(options.mesh)[0],
        weights=(module, tower) if tower else module,
        cache=plan.abstract_caches(),
        steps={"prefill": partial(step, False), "decode": partial(step, True)}
        | ({"picture": picture} if tower else {}),
        bytes_read=held - unread,
        unit="tokens",
        settings={"context": plan.context, "max_batch": plan.buckets.max_batch},
        notes=notes,
    )


def _tower(checkpoint: Checkpoint, options: LoadOptions, target: Target) -> tuple[Tower | None, list[str]]:
    """The vision tower, which lies whole on the first device, or a note that says why it is left out."""
    try:
        tower = checkpoint.open_tower() if checkpoint.open_tower else None
    except JaxqError as error:
        return None, [f"its vision tower is left out: {error}"]
    return Vision(tower, options).described(_first_device(target)) if tower else None, []


def _first_device(target: Target) -> Mesh:
    return Mesh(target.devices[:1], ("device",))


def _unread_bytes(module: Decoder) -> int:
    """The weights that decoding one token does not read: embedding tables, and the experts not chosen."""
    config, unread = module.config, 0.0
    head = module.lm_head or module.model.embed_tokens
    for _, layer in named_modules(module):
        if isinstance(layer, ExpertLinear) and isinstance(config, MoeConfig):
            unread += bytes_per_device(layer) * (1 - config.num_experts_per_tok / config.num_experts)
        elif isinstance(layer, Embedding) and layer is not head:
            unread += bytes_per_device(layer)
    return int(unread)
