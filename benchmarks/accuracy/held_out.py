"""Text that no calibration sees, and a model's divergence from its original on each kind of it."""

import argparse
import hashlib
import itertools
import json
import tomllib
from functools import cached_property
from pathlib import Path

import numpy as np

import jaxq
from jaxq.training.data.corpus import Corpus
from jaxq.training.evaluation import Quality, read_chunks, score

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, CHUNKS, FEW_CHUNKS = 512, 12, 4
KINDS = ("prose", "code", "chat", "others' chat")
QUESTIONS = (
    "How do I make a good cup of tea?",
    "Write a short letter to thank a neighbour for watering my plants.",
    "What is the difference between a list and a tuple in Python?",
    "Plan a rainy day for two small children.",
    "I can't sleep before exams. What should I try?",
    "Explain why the sky is blue to a six-year-old.",
    "Suggest a name and a slogan for a bicycle repair shop.",
    "What should I ask before I rent a flat?",
)


class Reference:
    """An original of the SmolLM2 family. Its logits are kept in `folder`, since every row needs them."""

    def __init__(self, source: str, folder: Path, prose: Path) -> None:
        self.model, self._prose = jaxq.load(source, context=CONTEXT), prose
        self._source, self._folder = source, folder / "reference"
        self._folder.mkdir(parents=True, exist_ok=True)

    def logits(self, ids: np.ndarray) -> np.ndarray:
        file = self._folder / f"{hashlib.sha256(self._source.encode() + ids.tobytes()).hexdigest()[:16]}.npy"
        if not file.exists():
            np.save(file, self.model.logits(ids))
        return np.load(file, mmap_mode="r")

    @cached_property
    def prose(self) -> np.ndarray:
        return read_chunks(self.model, Corpus(self._prose), CONTEXT, CHUNKS)

    @cached_property
    def texts(self) -> list[np.ndarray]:
        """Chunks of each of `KINDS`. The code is Python's `argparse`, and the chat is the 135M's answers."""
        code = read_chunks(self.model, Corpus(Path(argparse.__file__)), CONTEXT, FEW_CHUNKS)
        written = tomllib.loads(Path(__file__).with_name("held_out_chats.toml").read_text(encoding="utf-8"))
        return [self.prose, code, self._chats(self._answered()), self._chats(written["chats"])]

    def scores(self, path: Path) -> list[Quality]:
        with jaxq.load(path, context=CONTEXT) as model:
            return [score(model, chunks, self) for chunks in self.texts]

    def _answered(self) -> list[list[str]]:
        if not (file := self._folder / "answers.json").exists():
            model = self.model if self._source == SMOLLM2 else jaxq.load(SMOLLM2, context=CONTEXT)
            asked = [[{"role": "user", "content": question}] for question in QUESTIONS]
            answers = model.generate(asked, max_tokens=256, temperature=0.8, seed=0)
            file.write_text(json.dumps(list(zip(QUESTIONS, answers, strict=True))), encoding="utf-8")
        return json.loads(file.read_bytes())

    def _chats(self, chats: list[list[str]]) -> np.ndarray:
        def row(turns: list[str]) -> dict:
            pairs = zip(itertools.cycle(["user", "assistant"]), turns)
            return {"messages": [{"role": role, "content": text} for role, text in pairs]}

        return read_chunks(self.model, Corpus(list(map(row, chats))), CONTEXT // 2, FEW_CHUNKS)
