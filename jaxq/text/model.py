"""The language model that `jaxq.load` gives."""

import copy
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxq import formats
from jaxq.engine.engine import Engine
from jaxq.engine.request import Delta, Request, Sampling
from jaxq.engine.runner.adapters import NO_ADAPTERS, Adapters
from jaxq.engine.runner.cache_plan import CachePlan
from jaxq.engine.runner.runner import Runner
from jaxq.engine.speculation.speculation import Drafter
from jaxq.errors import JaxqError
from jaxq.fields import checked_integer
from jaxq.formats.adapters import save_gguf_adapter
from jaxq.formats.adapters.base import StoredAdapter
from jaxq.formats.adapters.lora import StoredLoRA
from jaxq.formats.model_card import AS_LOADED
from jaxq.formats.staging import require_inputs_kept
from jaxq.formats.writing import format_for, text_format
from jaxq.models.language.decoder import Decoder
from jaxq.models.language.multi_token_head import MultiTokenHead
from jaxq.runtime.distributed.hosts import agreed_seed, write_on_first_host
from jaxq.runtime.loaded import LoadedModel
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.weights import stored_tensors
from jaxq.text.chat.events import Event, Reply, TaggedText
from jaxq.text.chat.pictures import NO_TOWER, Sight
from jaxq.text.options import default_sampling, parse_sampling
from jaxq.text.prompts import Prompt, Prompts, is_batch, is_conversation, token_ids
from jaxq.text.tokenizer.detokenizer import Detokenizer
from jaxq.text.tokenizer.tokenizer import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from jaxq.text.chat.conversation import Chat, Conversation, Turn

# It takes a path, and whether to overwrite.
WriteAdapter = Callable[[str | os.PathLike[str], bool], None]

_KEY_SAMPLE = (
    'The river rose in March 1912, and by the ninth day the lower town stood in water. "We lost the mill," '
    'wrote its owner, "but not the books." Engineers later raised the banks by 2.5 metres; since then it has '
    "flooded only twice. Would a higher wall have cost less?\n\ndef level(day):\n    return 3 * day + 1\n"
)
_KEY_SAMPLE_IDS = 64  # A model with no tokenizer is measured on its first ids.


class LanguageModel(LoadedModel):
    """`module` is the Flax NNX decoder: call it on ids `[batch, tokens]`, under `jax.jit` or `jax.grad`.

    The module is the base model, without any adapter.
    """

    kind = "language"
    # Makes the `EmbeddingModel` over a language model. The pooling layer, which is above this one, sets it.
    make_embedding_model: Callable[..., Any]
    _write_adapter: WriteAdapter | None = None
    sight: Sight | None = None
    why_blind = NO_TOWER

    def __init__(
        self,
        module: Decoder,
        checkpoint: formats.Checkpoint,
        plan: CachePlan,
        options: LoadOptions,
        adapters: Adapters = NO_ADAPTERS,
        drafter: Drafter | None = None,
        sight: Sight | None = None,
        head: MultiTokenHead | None = None,
    ) -> None:
        self.module, self.checkpoint, self.options, self.sight = module, checkpoint, options, sight
        vocabulary = adapters.vocabularies.get(None, checkpoint.vocabulary)
        self.tokenizer = load_tokenizer(
            dataclasses.replace(checkpoint, vocabulary=vocabulary), self._controls
        )
        sample, suppressed = key_sample(self.tokenizer, module), self.tokenizer.vocabulary.suppress_token_ids
        runner = Runner(module, plan, sample, suppressed=suppressed, adapters=adapters, head=head)
        self.engine = Engine(runner, drafter)
        self.prompts = Prompts(self.tokenizer, plan.context)
        self._conversations: dict[str | None, Conversation] = {}  # By dialect.
        self._adapter_models: dict[str, LanguageModel] = {}
        if options.chat_template:
            self.prompts.template.check()

    @property
    def context(self) -> int:
        """The most tokens in one request, prompt and reply together."""
        return self.engine.context

    @property
    def sees(self) -> bool:
        """Whether messages may hold pictures."""
        return self.sight is not None

    @property
    def default_sampling(self) -> dict[str, Any]:
        """The options that the server and `jaxq chat` start from: `generate(..., **default_sampling)`."""
        return default_sampling(self.tokenizer.vocabulary.sampling, self.tokenizer.source)

    def logits(self, ids: ArrayLike, *, adapter: str | None = None) -> np.ndarray:
        """float32 `[len(ids), vocabulary]`, by the path that generation takes."""
        request = Request(token_ids(ids), Sampling(max_tokens=0), prompt_output="logits", adapter=adapter)
        self.engine.check(request)
        logits, done = np.empty((len(request.prompt), self.engine.vocab_size), np.float32), 0
        for _, delta in self.engine.run([request]):
            if delta.prompt_logits is not None:
                end = done + len(delta.prompt_logits)
                logits[done:end] = delta.prompt_logits
                done = end
        return logits

    def generate(
        self, prompt: Prompt | Sequence[Prompt], max_tokens: int | None = None, **options: Any
    ) -> Any:
        """The text that follows `prompt`, or a list for a list of prompts, which run as one batch.

        The options are `temperature` (0, the default, takes the likeliest token), `top_p`, `top_k`, `min_p`,
        `presence_penalty`, `frequency_penalty`, `repetition_penalty`, `penalty_last_n`, `logit_bias`, `seed`,
        `stop`, `stop_token_ids`, `min_tokens`, `ignore_eos`, and `enable_thinking` for the chat template.
        With no `max_tokens` the reply may fill the context. `adapter` names one of the LoRAs that were
        loaded, or is a list with a name or None for each prompt.

        Messages get the reply that `chat` gives, with any reasoning first, between `<think>` and `</think>`.
        """
        single = not is_batch(prompt)
        prompts: Any = [prompt] if single else prompt
        adapter = options.pop("adapter", None)
        adapters = [adapter] if single else _one_each("adapter", adapter, len(prompts))
        pairs = zip(prompts, adapters, strict=True)
        jobs = [self._request(one, max_tokens, options | {"adapter": name}) for one, name in pairs]
        pieces: list[list[str]] = [[] for _ in jobs]
        for index, delta in self.engine.run([request for request, _ in jobs]):
            _, text_of = jobs[index]
            pieces[index].append(text_of(delta))
        texts = ["".join(text) for text in pieces]
        return texts[0] if single else texts

    def stream(self, prompt: Prompt, max_tokens: int | None = None, **options: Any) -> Iterator[str]:
        """What `generate` gives for one prompt, piece by piece."""
        request, text_of = self._request(prompt, max_tokens, options)
        return filter(None, (text_of(delta) for _, delta in self.engine.run([request])))

    def chat(
        self,
        messages: Any,
        tools: Sequence[Any] | None = None,
        schema: Any = None,
        *,
        tool_choice: Any = "auto",
        parallel_tool_calls: bool = True,
        regex: str | None = None,
        choice: Sequence[str] | None = None,
        grammar: str | None = None,
        reasoning_effort: str | None = None,
        enable_thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        logprobs: int | None = None,
        dialect: str | None = None,
        adapter: Any = None,
        picture_tokens: int | None = None,
        **options: Any,
    ) -> Any:
        """The reply to a conversation, with its reasoning and its tool calls apart from its text.

        A list of conversations runs as one batch and gives a list of replies. `schema` and `adapter` may
        then be lists too, with an entry or None for each.

        `messages` and `tools` have the shapes of OpenAI's chat API. `tool_choice` is "auto", "none",
        "required" or a tool's name. The answer can be held to a JSON `schema` (a dict or a pydantic class),
        a `regex`, a `choice` of strings or a `grammar` in Lark or GBNF. `logprobs` is how many alternatives
        to score with each token. The other options are `generate`'s, `max_tokens` among them.

        If the model `sees`, content may hold `{"type": "image", "image": a PIL image or a path}`, or an
        `image_url` with a data URL. Each picture takes at most `picture_tokens`.
        """
        from jaxq.text.chat.conversation import Chat, Format, Tool, ToolChoice

        def answer_format(schema: Any) -> Format | None:
            schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
            formats = {"schema": schema, "regex": regex, "choice": choice, "grammar": grammar}
            return Format.one_of({kind: Format(kind, value) for kind, value in formats.items()})

        thinking = {} if enable_thinking is None else {"enable_thinking": bool(enable_thinking)}
        chat = Chat(
            messages=messages,
            sampling=_sampling(options, others=inspect.signature(self.chat).parameters),
            tools=[Tool.parse(tool) for tool in ([tools] if isinstance(tools, Mapping) else tools or ())],
            tool_choice=ToolChoice.parse(tool_choice, parallel_tool_calls),
            effort=reasoning_effort,
            template_variables={**(chat_template_kwargs or {}), **thinking},
            continue_final_message=continue_final_message,
            top_logprobs=0 if logprobs is True else None if logprobs is False else logprobs,
            picture_tokens=picture_tokens
            if picture_tokens is None
            else checked_integer("picture_tokens", picture_tokens, 1),
        )
        if not (is_batch(messages) and len(messages)):
            chat = dataclasses.replace(chat, format=answer_format(schema))
            return Reply.of(list(self._events(self._turn(chat, dialect, adapter))))
        turns, count = [], len(messages)
        each = zip(
            messages, _one_each("schema", schema, count), _one_each("adapter", adapter, count), strict=True
        )
        for index, (conversation, own_schema, own_adapter) in enumerate(each):
            # Without a seed each chat draws its own, so that equal chats may get different replies.
            sampling = _sampling(options, others=())
            try:
                own = dataclasses.replace(
                    chat, messages=conversation, format=answer_format(own_schema), sampling=sampling
                )
                turns.append(self._turn(own, dialect, own_adapter))
            except JaxqError as error:
                raise JaxqError(f"chat {index}: {error}") from None
        events: list[list[Event]] = [[] for _ in turns]
        for index, delta in self.engine.run([turn.request for turn in turns]):
            events[index] += turns[index].reader.events(delta)
        return list(map(Reply.of, events))

    def embed(self, texts: Prompt | Iterable[Prompt], **options: Any) -> np.ndarray:
        """As `EmbeddingModel.embed`, for a model whose files name a pooling."""
        return self._embedding_model.embed(texts, **options)

    def rerank(self, query: str, documents: Iterable[str], **options: Any) -> np.ndarray:
        """As `Reranker.rerank`, for a model whose files name the tokens that it scores by."""
        return self._embedding_model.rerank(query, documents, **options)

    def save(
        self, path: str | os.PathLike[str], *, format: str | None = None, overwrite: bool = False
    ) -> None:
        """Writes the module's present weights in `format`, or in the one that `path` ends in, or as Orbax.

        An Orbax checkpoint may also go to `gs://`. A model that `finetune` gave writes its adapter, as a
        PEFT folder or as a GGUF file.
        """
        require_inputs_kept([path], self.options.inputs)
        chosen = text_format(format_for(path, format), path)
        if self._write_adapter and chosen == "gguf":
            adapter = StoredAdapter(dict(self.fixed_adapter or {}), self.checkpoint.vocabulary, None)
            save_gguf_adapter(adapter, self.checkpoint, path, overwrite)
            return
        if self._write_adapter:
            if format and chosen != "hf":
                raise JaxqError(
                    f"format is {format!r}, but an adapter is saved as hf (PEFT's folder) or gguf"
                )
            self._write_adapter(path, overwrite)
            return
        checkpoint, recipe = self.to_checkpoint(), self.options.recipe
        history = dataclasses.replace(AS_LOADED, recipe=recipe.name if recipe else None)

        def write(tensors: Mapping[str, formats.StoredTensor]) -> None:
            formats.write_checkpoint(
                dataclasses.replace(checkpoint, tensors=tensors), path, chosen, overwrite, history
            )

        write_on_first_host(write, checkpoint.tensors)

    # What follows is for the commands, the server and training.

    def to_checkpoint(self) -> formats.Checkpoint:
        """The model's checkpoint, with the module's present weights."""
        self.require_no_fixed_adapter()
        return self.base_checkpoint()

    def base_checkpoint(self) -> formats.Checkpoint:
        """As `to_checkpoint`, and without any adapter."""
        tensors = stored_tensors(self.module, like=self.checkpoint.tensors)
        return dataclasses.replace(self.checkpoint, tensors=tensors)

    def reply_events(self, messages: Any, options: Mapping[str, Any]) -> Iterator[Event]:
        """What `chat` gives for these sampling options, as it comes."""
        from jaxq.text.chat.conversation import Chat

        return self._events(self._turn(Chat(messages=messages, sampling=_sampling(options, ())), None, None))

    @property
    def adapter_names(self) -> list[str]:
        return [name for name in self.engine.runner.adapters.names if name]

    def for_adapter(self, name: str | None) -> "LanguageModel":
        """This model, with the adapter's own template and tokenizer if it has any. The engine is shared."""
        vocabularies = self.engine.runner.adapters.vocabularies
        if not isinstance(name, str) or name not in vocabularies:
            return self
        if name not in self._adapter_models:
            model = copy.copy(self)
            model.tokenizer = Tokenizer(vocabularies[name], name, self._controls)
            model.prompts, model._conversations = Prompts(model.tokenizer, self.context), {}
            self._adapter_models[name] = model
        return self._adapter_models[name]

    def conversation(self, dialect: str | None = None) -> "Conversation":
        # Imported on first use, so that a model which never chats needs no llguidance.
        from jaxq.text.chat.conversation import Conversation

        if dialect not in self._conversations:
            self._conversations[dialect] = Conversation(
                self.engine, self.tokenizer, self.prompts, dialect, self.sight, self.why_blind
            )
        return self._conversations[dialect]

    @property
    def fixed_adapter(self) -> Mapping[str, StoredLoRA] | None:
        """The updates of the adapter that always applies."""
        return self.engine.runner.adapters.stored.get(None)

    def require_no_fixed_adapter(self) -> None:
        if self.fixed_adapter:
            raise JaxqError(
                "this model's adapter always applies, and would be lost: load the model without it, or merge "
                "the two with `jaxq fold` or `jaxq convert --adapter`"
            )

    def with_adapter(
        self, updates: Mapping[str, StoredLoRA], write: WriteAdapter | None = None
    ) -> "LanguageModel":
        """A model on the same weights, to which these updates always apply. Its `save` calls `write`."""
        vocabulary = self.engine.runner.adapters.vocabularies.get(None)
        adapters = Adapters({None: updates}, self.options, {None: vocabulary} if vocabulary else {})
        adapters.place()
        model = LanguageModel(
            self.module, self.checkpoint, self.engine.runner.plan, self.options, adapters, sight=self.sight
        )
        model._write_adapter, model.make_embedding_model = write, self.make_embedding_model
        return model

    @property
    def embeds(self) -> bool:
        return self.checkpoint.pipeline is not None

    @property
    def source(self) -> str:
        return self.checkpoint.path

    @property
    def _controls(self) -> list[str]:
        """A placeholder that is typed in a message must stay text."""
        return [self.sight.vision.placeholder] if self.sight else []

    @functools.cached_property
    def _embedding_model(self) -> Any:
        return self.make_embedding_model(self)

    def _release(self) -> None:
        self.engine.close()
        for model in (self, *self._adapter_models.values()):
            model.prompts.template.close()
            for conversation in model._conversations.values():
                conversation.close()

    def _turn(self, chat: "Chat", dialect: str | None, adapter: str | None) -> "Turn":
        """Every chat in Python and in the commands comes through here, and goes on as the server's do."""
        conversation = self.for_adapter(adapter).conversation(dialect)
        [turn] = conversation.turns(chat)
        return turn._replace(request=dataclasses.replace(turn.request, adapter=adapter))

    def _events(self, turn: "Turn") -> Iterator[Event]:
        return (event for _, delta in self.engine.run([turn.request]) for event in turn.reader.events(delta))

    def _request(
        self, prompt: Prompt, max_tokens: int | None, options: Mapping[str, Any]
    ) -> tuple[Request, Callable[[Delta], str]]:
        """The engine's request, and what gives the text of each of its deltas."""
        options = {**options, "max_tokens": max_tokens}
        thinking, adapter = options.pop("enable_thinking", None), options.pop("adapter", None)
        sampling = _sampling(options, others=["enable_thinking", "adapter"])
        if is_conversation(prompt):
            from jaxq.text.chat.conversation import Chat

            variables = {} if thinking is None else {"enable_thinking": bool(thinking)}
            chat, text = Chat(messages=prompt, sampling=sampling, template_variables=variables), TaggedText()
            request, reader = self._turn(chat, None, adapter)
            self.engine.check(request)
            return request, lambda delta: "".join(map(text.add, reader.events(delta)))
        model = self.for_adapter(adapter)
        ids = model.prompts.encode(prompt)
        request = Request(ids, sampling, reader=Detokenizer(model.tokenizer, sampling, ids), adapter=adapter)
        self.engine.check(request)
        return request, lambda delta: delta.text


def key_sample(tokenizer: Tokenizer, module: Decoder) -> list[int]:
    """Ordinary text, on which a cache measures its keys' usual offsets."""
    return (
        tokenizer.encode(_KEY_SAMPLE)
        if tokenizer.has_text
        else list(range(min(_KEY_SAMPLE_IDS, module.config.vocab_size)))
    )


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    """An argument for each of `count` prompts, from a list of them or from one for all."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        things = "names" if name == "adapter" else "entries"
        raise JaxqError(f"{name} has {len(value)} {things} for {count} prompts: give one for each")
    return value


def _sampling(options: Mapping[str, Any], others: Collection[str]) -> Sampling:
    """Every host of a pod must draw the same tokens, so they agree on a seed where none is given."""
    seed = agreed_seed() if options.get("seed") is None else options["seed"]
    return parse_sampling({**options, "seed": seed}, others)
