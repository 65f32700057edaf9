"""jaxq as a model of lm-eval, EleutherAI's evaluation harness. It needs the extra `lm-eval`.

Importing this module registers the model `jaxq`. lm-eval finds no plug-ins by itself, so
`python -m jaxq.lm_eval` is its command with that done.
"""

import inspect
import itertools
import os
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import log_softmax

from jaxq import progress, sources
from jaxq.engine.request import Request, Sampling
from jaxq.errors import JaxqError
from jaxq.runtime.cache.compilation_cache import keep_compilations
from jaxq.text.chat.conversation import Chat
from jaxq.text.model import LanguageModel
from jaxq.text.options import parse_sampling
from jaxq.text.tokenizer.detokenizer import Detokenizer
from jaxq.training.journal import fingerprint

try:
    import lm_eval.models  # noqa: F401  The registry loads lm-eval's own models only while it is empty.
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    _REMEDY = (
        f"{error.name} is not installed: it comes with the extra jaxq[lm-eval], or `pip install lm-eval`"
    )
    raise SystemExit(f"jaxq: {_REMEDY}") if __name__ == "__main__" else ImportError(_REMEDY) from None

# lm-eval passes these to every model. The engine batches by itself, on JAX's devices, and runs no hub code.
_WITHOUT_EFFECT = ("batch_size", "max_batch_size", "device", "trust_remote_code")
# The names that lm-eval's own models give to arguments of `jaxq.load`.
_ALIASES = {"max_length": "context", "peft": "adapters", "adapter": "adapters"}
# Enough to keep the engine's batch full. Results reach lm-eval's cache after each such part.
_REQUESTS_AT_ONCE = 256

Pair = tuple[list[int], list[int]]  # A context's tokens, and its continuation's.


@register_model("jaxq")
class JaxqLM(TemplateLM):
    """`pretrained` is a source or a loaded model, and `options` are those of `jaxq.load`.

    A prompt that does not fit the context is refused, unless `truncate` lets its start be cut. With
    `think_end_token`, a generated answer is what follows that text.
    """

    def __init__(
        self,
        pretrained: str | LanguageModel | None = None,
        *,
        add_bos_token: bool | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        max_gen_toks: int = 256,
        truncate: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.model = _loaded(pretrained, options)
        self._vocabulary = self.model.tokenizer.vocabulary
        self._adds_bos, self._truncates = add_bos_token is not False, truncate
        self._variables = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._think_end, self._max_gen_toks = think_end_token, max_gen_toks

    @property
    def eot_token_id(self) -> int:
        if self._vocabulary.eos_token_id is None:
            raise JaxqError(f"{self.model.source} has no EOS token to put before a text: choose another task")
        return self._vocabulary.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self._vocabulary.bos_token_id is None else self._vocabulary.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        """It names the cache of rendered requests, so it follows all that shapes them."""
        return "jaxq-" + fingerprint(
            self.chat_template(), self._vocabulary.tokenizer_json, str(self._variables)
        )

    def chat_template(self, chat_template: bool | str = True) -> str:
        if isinstance(chat_template, str):
            raise JaxqError(f"a template cannot be named, as {chat_template!r} is: give chat_template=FILE")
        return self.model.prompts.template.source or ""

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        chat = Chat(
            messages=chat_history,
            template_variables=self._variables,
            continue_final_message=not add_generation_prompt,
        )
        return self.model.prompts.template.as_text(self.model.conversation().render(chat).text)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokenizer, bos = self.model.tokenizer, self._vocabulary.bos_token_id
        if add_special_tokens is None:
            has_bos = bos is not None and string.startswith(tokenizer.decode([bos]))
            add_special_tokens = self._adds_bos and not has_bos
        return tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        room = self.model.context + 1  # The last token is scored, and not read.
        pairs = [(self._fitted(context, room - len(rest)), rest) for _, context, rest in requests]
        results = []
        for request, result in zip(requests, _in_parts("Scoring", self._scores, pairs), strict=True):
            self.cache_hook.add_partial("loglikelihood", request[0], result)
            results.append(result)
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[Pair]:
            overlapping = get_rolling_token_windows(
                self.tok_encode(text), self.prefix_token_id, self.model.context, context_len=1
            )
            return list(map(make_disjoint_window, overlapping))

        of_each, results = [windows(*request.args) for request in requests], []
        scores = _in_parts("Scoring", self._scores, list(itertools.chain(*of_each)))
        for request, own in zip(requests, of_each, strict=True):
            results.append(sum(logprob for logprob, _ in itertools.islice(scores, len(own))))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, results[-1])
        scores.close()
        return results

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        settings = [normalize_gen_kwargs(request.args[1], self._max_gen_toks) for request in requests]
        jobs = [
            self._generation(request.args[0], own) for request, own in zip(requests, settings, strict=True)
        ]
        results = []
        for request, own, text in zip(
            requests, settings, _in_parts("Generating", self._texts, jobs), strict=True
        ):
            results.append(postprocess_generated_text(text, own["until"], self._think_end))
            self.cache_hook.add_partial("generate_until", request.args, results[-1])
        return results

    def _fitted(self, prompt: list[int], room: int) -> list[int]:
        if len(prompt) > room and not (self._truncates and room > 0):
            raise JaxqError(
                f"a prompt of {len(prompt)} tokens and its answer need {len(prompt) - room} more than the "
                f"context of {self.model.context}: give a longer max_length"
                + (", or truncate=True to cut the prompt's start" if room > 0 else "")
            )
        return prompt[-room:]

    def _scores(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether all its tokens are the likeliest."""
        jobs = [(index, one) for index, pair in enumerate(pairs) for one in self._scoring(*pair)]
        logprobs, are_greedy = [0.0] * len(pairs), [True] * len(pairs)
        for job, delta in self.model.engine.run([request for _, request in jobs]):
            index, _ = jobs[job]
            for token, logprob, [(likeliest, _)] in delta.prompt_scores:
                logprobs[index] += logprob
                are_greedy[index] &= token == likeliest
            if delta.prompt_logits is not None:
                [logits], token = delta.prompt_logits, pairs[index][1][-1]
                logprobs[index] += float(log_softmax(logits)[token])
                are_greedy[index] &= token == int(logits.argmax())
        return list(zip(logprobs, are_greedy, strict=True))

    def _scoring(self, context: list[int], continuation: list[int]) -> Iterator[Request]:
        """Only the continuation is scored, so a context that choices share can come from the prefix cache."""
        context = context or [self.prefix_token_id]
        ids, nothing = (context + continuation)[: self.model.context], Sampling(max_tokens=0)
        if len(ids) > len(context):
            yield Request(ids, nothing, top_logprobs=1, prompt_output="scores", outputs_from=len(context) - 1)
        if len(ids) < len(context) + len(continuation):  # The context has no place for the last token.
            yield Request(ids, nothing, prompt_output="logits", outputs_from=len(ids) - 1)

    def _generation(self, prompt: str, settings: dict[str, Any]) -> Request:
        options = dict(settings)
        if options.pop("do_sample"):
            # lm-eval seeds NumPy, so its --seed repeats a run.
            options = {"temperature": 1.0, "seed": int(np.random.randint(2**31))} | options
        if options.get("num_beams") == 1:
            del options["num_beams"]
        stops, longest = list(filter(None, options.pop("until"))), options.pop("max_gen_toks")
        # Stop strings are for the answer, and would cut a thought short.
        sampling = parse_sampling(options | {"max_tokens": longest, "stop": () if self._think_end else stops})
        ids = self._fitted(self.tok_encode(prompt) or [self.prefix_token_id], self.model.context - longest)
        shown: dict[str, Any] = {"shown": [self._think_end]} if self._think_end else {}
        return Request(ids, sampling, reader=Detokenizer(self.model.tokenizer, sampling, ids, **shown))

    def _texts(self, requests: Sequence[Request]) -> list[str]:
        texts = [""] * len(requests)
        for index, delta in self.model.engine.run(requests):
            texts[index] += delta.text
        return texts


def _loaded(pretrained: str | LanguageModel | None, given: dict[str, Any]) -> LanguageModel:
    options = {
        _ALIASES.get(name, name): value for name, value in given.items() if name not in _WITHOUT_EFFECT
    }
    known = [*inspect.signature(sources.load).parameters][1:]
    if unknown := [name for name in options if name not in known]:
        own = [*inspect.signature(JaxqLM).parameters][:-1]
        raise JaxqError(f"the model jaxq has no argument {unknown[0]}: choose from {', '.join(own + known)}")
    if pretrained is None:
        raise JaxqError("no model is named: give --model_args pretrained=SOURCE")
    model: Any = pretrained
    if isinstance(pretrained, str | os.PathLike):
        model = sources.load(pretrained, **options)
    elif options:
        raise JaxqError(f"the model is already loaded: give {next(iter(options))} to jaxq.load")
    if getattr(model, "kind", None) != "language":
        raise JaxqError(f"pretrained is {type(model).__name__}: give a language model")
    return model


def _in_parts[T, R](title: str, run: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> Generator[R]:
    with progress.task(title, len(items)) as advance:
        for part in itertools.batched(items, _REQUESTS_AT_ONCE):
            results = run(part)
            advance(len(part))
            yield from results


def main() -> None:
    from lm_eval.__main__ import cli_evaluate

    keep_compilations()
    try:
        with progress.showing_progress():
            cli_evaluate()
    except JaxqError as error:
        print("jaxq:", error, file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
