"""`/v1/completions`."""

from collections.abc import Sequence
from typing import Any

from jaxq.engine.request import Delta, Request, Score
from jaxq.serve.bodies import MAX_CHOICES, CompletionBody
from jaxq.serve.errors import ApiError
from jaxq.serve.exchange import Exchange, Json, Kind, token_text
from jaxq.serve.worker import Worker
from jaxq.text.detokenizer import Detokenizer
from jaxq.text.stop_strings import TextStream
from jaxq.text.tokenizer import Tokenizer

_KIND = Kind("cmpl", whole="text_completion", chunk="text_completion")
_LOGPROB_FIELDS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def complete(body: CompletionBody, worker: Worker) -> Exchange:
    single = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    prompts: Sequence[Any] = [body.prompt] if single else body.prompt
    if len(prompts) * body.n > MAX_CHOICES:
        raise ApiError(
            400, f"{len(prompts)} prompts times n={body.n} is more than {MAX_CHOICES}", param="prompt"
        )
    sampling, tokenizer = body.sampling(body.max_tokens), worker.tokenizer
    scores_prompt = body.echo and body.logprobs is not None
    requests, choices = [], []
    for prompt in prompts:
        ids = worker.prompts.encode(prompt)
        worker.engine.check(Request(ids, sampling))
        echoed = "" if not body.echo else prompt if isinstance(prompt, str) else tokenizer.decode(ids)
        for choice in range(body.n):
            output: Any = "scores" if scores_prompt else None
            reader = Detokenizer(tokenizer, sampling)
            requests.append(
                Request(
                    ids, sampling, choice, top_logprobs=body.logprobs, prompt_output=output, reader=reader
                )
            )
            choices.append(_Choice(tokenizer, ids, echoed, body.logprobs is not None, scores_prompt))
    return Exchange(_KIND, worker, body, requests, choices)


class _Choice:
    def __init__(
        self, tokenizer: Tokenizer, ids: list[int], echoed: str, scored: bool, scores_prompt: bool
    ) -> None:
        self._tokenizer, self._echoed, self._scored = tokenizer, echoed, scored
        self._pieces: list[Json] = []
        # Offsets count characters from the start of the prompt, echoed or not.
        self._characters = TextStream()
        self._offset = len(tokenizer.decode(ids)) if scored and not scores_prompt else 0
        self._unscored = ids[:1] if scores_prompt else []

    def add(self, delta: Delta) -> Json | None:
        rows = [self._row(token, None) for token in self._unscored]
        rows += [self._row(score.token, score) for score in (*delta.prompt_scores, delta.score) if score]
        text, self._echoed, self._unscored = self._echoed + delta.text, "", []
        if not (text or rows or delta.finish_reason):
            return None
        logprobs = {name: [row[i] for row in rows] for i, name in enumerate(_LOGPROB_FIELDS)}
        piece = {
            "text": text,
            "logprobs": logprobs if self._scored else None,
            "finish_reason": delta.finish_reason,
        }
        self._pieces.append(piece)
        return piece

    def whole(self) -> Json:
        scored = [piece["logprobs"] for piece in self._pieces if self._scored]
        logprobs = {name: [entry for part in scored for entry in part[name]] for name in _LOGPROB_FIELDS}
        text = "".join(piece["text"] for piece in self._pieces)
        return self._pieces[-1] | {"text": text, "logprobs": logprobs if self._scored else None}

    def _row(self, token: int, score: Score | None) -> tuple[Any, ...]:
        data, offset = self._tokenizer.token_bytes(token), self._offset
        self._offset += len(self._characters.feed(data))
        if score is None:
            return token_text(data), None, None, offset
        top = {token_text(self._tokenizer.token_bytes(t)): p for t, p in [*score.top, (token, score.logprob)]}
        return token_text(data), score.logprob, top, offset
