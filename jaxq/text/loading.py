"""From a language model's checkpoint to the model."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import starmap, zip_longest
from typing import Any, NamedTuple

from flax import nnx

from jaxq import formats
from jaxq.engine.runner.adapters import Adapters
from jaxq.engine.runner.cache_plan import CPU_ASSURED_BYTES, CachePlan, plan_cache
from jaxq.engine.runner.dry_run import temporary_bytes, trace_every_step
from jaxq.engine.runner.runner import Runner
from jaxq.engine.speculation.draft_model import DraftModel
from jaxq.engine.speculation.ngrams import NgramDrafter
from jaxq.engine.speculation.own_head import HeadDrafter
from jaxq.engine.speculation.speculation import Drafter
from jaxq.errors import JaxqError
from jaxq.fields import Fields, brief
from jaxq.formats import Checkpoint
from jaxq.formats.adapters import open_adapter
from jaxq.formats.checkpoint import StoredTensor
from jaxq.formats.hf.config import decoder_config
from jaxq.formats.mtp.opening import with_head, with_published_head
from jaxq.formats.summary import Summary, decoder_summary
from jaxq.formats.vision.checkpoint import TowerCheckpoint
from jaxq.formats.vision.opening import with_tower
from jaxq.kernels.backends.mesh import devices_along
from jaxq.models.language.decoder import Decoder, abstract_decoder
from jaxq.models.language.multi_token_head import MultiTokenHead
from jaxq.models.layers.basic import ExpertLinear
from jaxq.models.parameters import assign, named_modules, named_parameters
from jaxq.quantize.recipes import Recipe, read_recipe
from jaxq.runtime import memory, weights
from jaxq.runtime.cache.stored_weights import kept_weights
from jaxq.runtime.options import MTP, NGRAM, OWN_DRAFTERS, LoadOptions
from jaxq.runtime.placement import bytes_per_device, device_bytes, splits
from jaxq.runtime.random_weights import PREFIX, named_config, random_tensors, random_tower
from jaxq.runtime.self_check.at_load import check_step_kernels
from jaxq.text.chat.pictures import NO_TOWER, Sight
from jaxq.text.head_loading import prepare_head, with_rounded_head
from jaxq.text.model import LanguageModel, key_sample
from jaxq.text.tokenizer.tokenizer import load_tokenizer


def open_draft(checkpoint: Checkpoint, options: LoadOptions) -> Checkpoint | None:
    """Opens the draft model that the options name, if they name one."""
    if options.speculate is None or options.speculate in OWN_DRAFTERS:
        return None
    try:
        path = formats.locate(options.speculate)
        if formats.holds_pipeline(path):
            raise JaxqError(f"{options.speculate} is an image model")
        draft = dataclasses.replace(formats.open_checkpoint(path), open_tower=None)  # It drafts from ids.
    except JaxqError as error:
        raise JaxqError(f'speculate takes "{NGRAM}", "{MTP}" or a language model: {error}') from None
    if difference := _first_difference(checkpoint, draft):
        raise JaxqError(
            f"{options.speculate} cannot draft for {checkpoint.path}, because it has another vocabulary "
            f'({difference}): choose a smaller model of the same family, or "{NGRAM}"'
        )
    return draft


def _first_difference(model: Checkpoint, draft: Checkpoint) -> str | None:
    """Models of one family may differ in their padding and their added tokens."""
    own, other = load_tokenizer(model), load_tokenizer(draft)
    if not (own.has_text and other.has_text):
        sizes = draft.config.vocab_size, model.config.vocab_size
        return None if sizes[0] == sizes[1] else f"{sizes[0]} tokens, not {sizes[1]}"
    for token in range(max(own.size, other.size)):
        pieces = other.piece(token), own.piece(token)
        if pieces[0] != pieces[1] and (own.is_ordinary(token) or other.is_ordinary(token)):
            return f"token {token} is {brief(pieces[0])}, not {brief(pieces[1])}"
    return None


# A step's temporaries may lie beside the logits of the step before it, and the allocator needs slack.
_TEMPORARY_COPIES = 3
_SLACK = 0.02
# A server on a CPU leaves the rest to its steps and to the user's other programs.
_CPU_SERVER_SHARE = 0.75
# A small model takes this much longer for each byte of weights than a large one.
_SMALL_MODEL_SLOWNESS = 1.5
# A costlier draft model or head would never be tried, though it was asked for.
_MOST_DRAFT_COST = 0.3

_PARTS = {"vision": with_tower, MTP: with_head}


class _Placed(NamedTuple):
    """A model whose weights are on the devices."""

    module: Decoder
    checkpoint: Checkpoint
    plan: CachePlan
    options: LoadOptions
    adapters: Adapters
    sight: Sight | None
    head: MultiTokenHead | None


def load(checkpoint: Checkpoint, options: LoadOptions, as_opened: bool = False) -> LanguageModel:
    """`as_opened` says that the tensors are unchanged from the files, so the disk cache may supply them."""
    draft = open_draft(checkpoint, options)
    model = _place(with_parts(checkpoint, options), options, as_opened)
    return _assemble(model, _place_draft(draft, model) if draft else None)


def load_together(
    checkpoints: Sequence[Checkpoint], options: LoadOptions, leave_half: bool = False
) -> list[LanguageModel]:
    """Loads a server's models, whose caches share the memory that their weights leave.

    `leave_half` keeps half of that memory for programs whose needs are unknown, such as an image model's.
    """
    if options.cache_memory:
        options = dataclasses.replace(options, cache_memory=max(options.cache_memory // len(checkpoints), 1))
    checkpoints = [with_parts(checkpoint, options) for checkpoint in checkpoints]
    drafts = [open_draft(checkpoint, options) for checkpoint in checkpoints]
    models = [_place(checkpoint, options, as_opened=True) for checkpoint in checkpoints]
    models += [_place_draft(draft, model) for draft, model in zip(drafts, models, strict=True) if draft]
    mesh = models[0].options.mesh
    if not options.cache_memory:
        models = _divide(models, _memory_for_caches(models, leave_half))
    names = " and ".join(checkpoint.path for checkpoint in checkpoints)
    remedy = "choose a shorter --context, less --cache-memory, or fewer models"
    memory.require_memory(sum(model.plan.nbytes for model in models), f"the cache of {names}", remedy, mesh)
    return list(starmap(_assemble, zip_longest(models[: len(checkpoints)], models[len(checkpoints) :])))


def with_chat_template(checkpoint: Checkpoint, options: LoadOptions) -> Checkpoint:
    """`checkpoint` with the options' template, if they have one, in place of all its own."""
    if options.chat_template is None:
        return checkpoint
    if checkpoint.vocabulary is None:
        raise JaxqError(f"{checkpoint.path} has no tokenizer, so it cannot chat: leave chat_template out")
    vocabulary = dataclasses.replace(
        checkpoint.vocabulary, chat_template=options.chat_template, named_chat_templates={}
    )
    return dataclasses.replace(checkpoint, vocabulary=vocabulary)


def with_parts(checkpoint: Checkpoint, options: LoadOptions) -> Checkpoint:
    """`checkpoint` with the vision tower and the multi-token head that the options ask for."""
    for name, source in options.parts:
        if name not in _PARTS:
            raise JaxqError(f"parts names {brief(name)}, but a language model's parts are vision and mtp")
        checkpoint = _PARTS[name](checkpoint, source)
    return with_published_head(checkpoint) if options.speculate == MTP else checkpoint


def _tower(checkpoint: Checkpoint) -> tuple[TowerCheckpoint | None, str]:
    """The tower's headers, or why there is none. A tower that is unusable does not keep text from working."""
    try:
        return checkpoint.open_tower() if checkpoint.open_tower else None, NO_TOWER
    except JaxqError as error:
        return None, f"its vision tower cannot be used: {error}"


def _sight(checkpoint: Checkpoint, options: LoadOptions) -> Sight | None:
    if (tower := _tower(checkpoint)[0]) is None:
        return None
    # Imported here, so that a model which takes only text needs no Pillow.
    from jaxq.media.resizing import fewest_tokens
    from jaxq.media.vision import Vision

    budget, fewest = options.picture_tokens, fewest_tokens(tower.preprocessing, tower.config)
    if budget is not None and budget < fewest:
        raise JaxqError(
            f"picture_tokens is {budget}, but a picture takes {fewest} in {checkpoint.path}: allow that many"
        )
    return Sight(Vision(tower, options), budget)


def open_adapters(checkpoint: Checkpoint, options: LoadOptions) -> Adapters:
    keeps_template = bool(options.chat_template)
    opened = {name: open_adapter(source, checkpoint, keeps_template) for name, source in options.adapters}
    vocabularies = {
        name: adapter.vocabulary
        for name, adapter in opened.items()
        if adapter.vocabulary and adapter.vocabulary != checkpoint.vocabulary
    }
    return Adapters({name: adapter.updates for name, adapter in opened.items()}, options, vocabularies)


def _assemble(model: _Placed, draft: _Placed | None) -> LanguageModel:
    _say_if_context_is_reduced(model)
    drafter: Drafter | None = NgramDrafter() if model.options.speculate == NGRAM else None
    if draft:
        # Decoding takes the time of reading the weights, and a small model reads less efficiently.
        cost = _SMALL_MODEL_SLOWNESS * bytes_per_device(draft.module) / bytes_per_device(model.module)
        plan = dataclasses.replace(draft.plan, verifies_drafts=False)
        runner = Runner(draft.module, plan, key_sample(load_tokenizer(draft.checkpoint), draft.module))
        drafter = DraftModel(runner, min(cost, _MOST_DRAFT_COST), model.module.config.vocab_size)
    module, checkpoint, plan, options, adapters, sight, head = model
    if head is not None:  # Each guess also reads the output layer.
        output_layer = module.model.embed_tokens if module.lm_head is None else module.lm_head
        cost = bytes_per_device((head, output_layer)) / bytes_per_device(module)
        drafter = HeadDrafter(min(cost, _MOST_DRAFT_COST))
    loaded = LanguageModel(module, checkpoint, plan, options, adapters, drafter, sight, head)
    loaded.why_blind = _tower(checkpoint)[1]
    return loaded


def _place_draft(draft: Checkpoint, model: _Placed) -> _Placed:
    """A draft model runs on the main model's devices, without its recipe or adapters."""
    context = min(model.plan.context, draft.config.longest_context)
    own = dataclasses.replace(model.options, recipe=None, adapters=(), cache_memory=None, context=context)
    return _place(draft, own, as_opened=True)


def plan_alone(module: Decoder, options: LoadOptions, spare: int, source: str) -> CachePlan:
    """Gives the cache half of `spare`, so that gradients or another model still fit, and sets the context."""
    plan = plan_cache(module, options, spare // 2, source)
    set_context(module, plan.context)
    return plan


def set_context(module: Decoder, context: int) -> None:
    """Some kinds of RoPE scale with the context, so the module must know the one that its cache holds."""
    module.model.context = context


def _place(checkpoint: Checkpoint, options: LoadOptions, as_opened: bool) -> _Placed:
    options = options.on_devices(default_mesh)
    module, tensors = prepare(checkpoint, options)
    divided, adapters = splits(module, options), open_adapters(checkpoint, options)
    sizes = (device_bytes(tensor.spec, options, divided.get(name)) for name, tensor in tensors.items())
    head, sight = prepare_head(checkpoint, options), _sight(checkpoint, options)
    weight_bytes = sum(sizes) + adapters.nbytes + (head.nbytes if head else 0)
    spare = _unclaimed(memory.free_bytes(options.mesh) - weight_bytes, options)
    plan = plan_alone(module, options, spare, checkpoint.path)
    smaller_cache = "less --cache-memory" if options.cache_memory else "a shorter --context"
    memory.require_memory(
        weight_bytes + plan.nbytes,
        f"{checkpoint.path} with a context of {plan.context} tokens",
        f"choose fewer bits with --quantize, {smaller_cache}, or a smaller model",
        options.mesh,
    )

    def trace() -> None:
        described = nnx.clone(module)
        weights.describe(described, tensors, options)
        trace_every_step(adapters.applied(described), plan, head.described() if head else None)

    # Before the weights are placed, since their layout is that of the kernel that passes.
    check_step_kernels(trace)

    def fill() -> dict[str, Any]:
        filled = nnx.clone(module)
        weights.fill(filled, tensors, options, checkpoint.path)
        return named_parameters(filled)

    weights.configure(module, options)
    assign(module, kept_weights(checkpoint, tensors, options, fill) if as_opened else fill())
    adapters.place()
    return _Placed(
        module, checkpoint, plan, options, adapters, sight, head.placed(checkpoint.path) if head else None
    )


def _unclaimed(free: int, options: LoadOptions) -> int:
    """Subtracts what other models' caches on the CPU may grow to, but leaves enough for a useful context."""
    if options.mesh:
        return free
    return max(free - memory.claimed_bytes(), min(free, 2 * CPU_ASSURED_BYTES))


def _say_if_context_is_reduced(model: _Placed) -> None:
    context, wanted = model.plan.context, model.checkpoint.config.default_context
    if context < wanted and not model.options.context:
        logging.getLogger(__name__).warning(
            f"jaxq: memory allows {model.checkpoint.path} a context of {context:,} tokens, "
            f"of its {wanted:,}. For more, give --cache-memory, --kv-cache int8, or a smaller --quantize"
        )


def _memory_for_caches(models: list[_Placed], leave_half: bool) -> int:
    mesh = models[0].options.mesh
    free = _unclaimed(memory.free_bytes(mesh), models[0].options)
    # A tower is read at the first picture, and must still fit then. It takes as much again to run.
    free = max(free - sum(2 * model.sight.vision.nbytes for model in models if model.sight), 0)
    if leave_half:
        return free // 2
    if not models[0].plan.buckets.on_accelerator:
        return int(free * _CPU_SERVER_SHARE)
    temporaries = sum(temporary_bytes(model.adapters.applied(model.module), model.plan) for model in models)
    return memory.least_over_hosts(int(free * (1 - _SLACK)) - _TEMPORARY_COPIES * temporaries, mesh)


def _divide(models: list[_Placed], nbytes: int) -> list[_Placed]:
    """Plans the caches again within `nbytes`. Each gets its least size and a share of the rest."""

    def plan(index: int, allowance: int) -> CachePlan:
        module, checkpoint, _, options, *_ = models[index]
        return plan_cache(module, options, allowance, checkpoint.path)

    least = [plan(index, 0).nbytes for index in range(len(models))]
    divided = list(models)

    def take(index: int, share: int) -> int:
        model, own = models[index], plan(index, least[index] + share)
        divided[index] = model._replace(plan=own)
        if own.context != model.plan.context:  # Attention's splits follow the context.
            set_context(model.module, own.context)
            check_step_kernels(
                partial(trace_every_step, model.adapters.applied(model.module), own, model.head)
            )
        return own.nbytes - least[index]

    wants = [plan(index, nbytes).nbytes - least[index] for index in range(len(models))]
    memory.divide_surplus(nbytes - sum(least), wants, take)
    return divided


def prepare(checkpoint: Checkpoint, options: LoadOptions) -> tuple[Decoder, Mapping[str, StoredTensor]]:
    """Returns the module without weights, and its tensors as the recipe rounds them."""
    tower, _ = _tower(checkpoint)
    config = tower.seeing(checkpoint.config) if tower else checkpoint.config
    module = abstract_decoder(config, options.compute_dtype)
    has_experts = any(isinstance(layer, ExpertLinear) for _, layer in named_modules(module))
    if devices_along(options.mesh, "experts") > 1 and not has_experts:
        raise JaxqError(
            f"the mesh has an expert axis, but {checkpoint.path} has no experts: use tensor instead"
        )
    return module, weights.quantized(module, checkpoint.tensors, options)


def default_mesh(devices: int) -> dict[str, int]:
    """Decoding spends its time reading weights, and only the tensor axis divides that work."""
    return {"tensor": devices}


def quantized_checkpoint(checkpoint: Checkpoint, options: LoadOptions) -> Checkpoint:
    """`checkpoint` with tensors that are rounded as they are read."""
    tensors = weights.quantized(abstract_decoder(checkpoint.config), checkpoint.tensors, options)
    return with_rounded_head(dataclasses.replace(checkpoint, tensors=tensors), options.recipe)


def describe(checkpoint: Checkpoint) -> Summary:
    config, vocabulary = checkpoint.config, checkpoint.vocabulary
    tower, why_blind = _tower(checkpoint)
    return {
        "name": checkpoint.about.get("name"),
        "license": checkpoint.about.get("license"),
        **decoder_summary(config),
        "context": config.max_position_embeddings,
        "rope_scaling": config.rope_scaling and type(config.rope_scaling).__name__.lower(),
        "tokenizer": bool(vocabulary and vocabulary.tokenizer_json),
        "why_no_tokenizer": vocabulary and vocabulary.why_no_tokenizer,
        "chat_template": bool(vocabulary and vocabulary.chat_template),
        "sampling": dict(vocabulary.sampling) if vocabulary and vocabulary.sampling else None,
        "vision": tower and tower.family.name,
        "why_no_vision": why_blind if checkpoint.open_tower and not tower else None,
        "multi_token_head": checkpoint.open_head is not None,
        "pooling": checkpoint.pipeline and ", ".join(checkpoint.pipeline.pooling),
        "why_no_embeddings": checkpoint.why_no_pipeline,
    }


def open_random(name: str, options: LoadOptions) -> Checkpoint:
    return with_chat_template(random_checkpoint(PREFIX + name, named_config(name), options.recipe), options)


def random_checkpoint(source: str, table: Mapping[str, Any], recipe: Recipe | None) -> Checkpoint:
    config = decoder_config(Fields(table["config"], source))
    tensors = random_tensors(abstract_decoder(config), recipe or read_recipe(table["quantize"]))
    open_tower = cache(partial(random_tower, source, table, config)) if "vision_config" in table else None
    return Checkpoint(
        format="random", path=source, config=config, vocabulary=None, tensors=tensors, open_tower=open_tower
    )
