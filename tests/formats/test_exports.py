"""Exports against what transformers, sentence-transformers and llama.cpp computed from them.

`tests/data/exports` has those programs' outputs, and a digest of the layout that each of them was given.
"""

import dataclasses
import functools
import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxq
from jaxq.formats import open_checkpoint
from jaxq.formats.opening import open_text_model
from jaxq.formats.tensors.views import cast, unpacked
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.models.language.decoder import abstract_decoder
from jaxq.models.parameters import assign
from jaxq.runtime.options import LoadOptions
from jaxq.sources import load_opened
from tests.formats import export_cases as cases
from tests.models import tiny
from tests.pooling.cases import INPUTS

pytestmark = pytest.mark.filterwarnings("ignore::jaxq.JaxqWarning")

EXPECTED = load_file(cases.DATA / "exports/expected.safetensors")
LAYOUTS = json.loads((cases.DATA / "exports/layouts.json").read_bytes())
ROWS = [11, 23]
QUICK = ("decoders/mixtral@w4a16", "decoders/gpt-oss-mxfp4", "embeddings/bert", "mistral")


def mostly_slow(names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in names]


def values(tensor):
    return np.asarray(unpacked(tensor).read(), np.float32)


def as_transformers_unpacks(checkpoint, pattern):
    """It unpacks some integers as it loads them, and then to the type of their scales."""

    def unpack(name, tensor):
        is_integer = isinstance(tensor.spec, PackedWeight) and tensor.spec.code.is_integer
        return cast(unpacked(tensor), tensor.spec.scales.dtype) if is_integer and pattern in name else tensor

    return dataclasses.replace(
        checkpoint, tensors={name: unpack(name, t) for name, t in checkpoint.tensors.items()}
    )


def tolerance(case, folder):
    """Requires the layout that the runtime was given. Another CPU may break a tie in rounding otherwise."""
    (layout, weights), (given_layout, given_weights) = cases.digests(folder).split(), LAYOUTS[case].split()
    assert layout == given_layout
    assert weights == given_weights or "@" in case
    return 1e-4 if weights == given_weights else 0.05


def logits(checkpoint):
    """With the weights unpacked, so that one program serves all of a family's recipes."""
    module = abstract_decoder(checkpoint.config, np.float32)
    module.model.context = len(cases.IDS)
    assign(module, {name: values(tensor) for name, tensor in checkpoint.tensors.items()})
    return np.asarray(tiny._call(module, cases.IDS % checkpoint.config.vocab_size))[ROWS]


@pytest.mark.parametrize("case", mostly_slow(cases.LANGUAGE))
def test_transformers_gives_jaxqs_logits(case, tmp_path):
    written = open_checkpoint(folder := cases.export(case, tmp_path))
    got = logits(as_transformers_unpacks(written, ".experts."))
    assert tiny.error(got, EXPECTED[case]) < tolerance(case, folder)
    # A writer and a reader could share a mistake, so the values are also compared with the source's.
    for name, tensor in open_checkpoint(cases.source_of(case)).tensors.items():
        original, bits = (
            values(tensor),
            getattr(getattr(written.tensors[name].spec, "code", None), "bits", 16),
        )
        bound = {4: 0.13, 8: 0.04, 16: 2**-8}[bits] if "@" in case else 0
        assert np.linalg.norm(values(written.tensors[name]) - original) <= bound * np.linalg.norm(original), (
            name
        )


@pytest.mark.parametrize("case", mostly_slow(cases.POOLING))
def test_sentence_transformers_gives_jaxqs_vectors_and_scores(case, tmp_path):
    folder = cases.export(case, tmp_path)
    source, written = open_text_model(cases.source_of(case)), open_text_model(folder)
    assert (written.kind, written.config) == (source.kind, source.config)
    kept = functools.partial(dataclasses.replace, max_tokens=None, prompts={})
    assert kept(written.pipeline) == kept(source.pipeline)
    assert {k: v for k, v in written.pipeline.prompts.items() if v} == {
        k: v for k, v in source.pipeline.prompts.items() if v
    }
    with load_opened(as_transformers_unpacks(written, ""), LoadOptions(dtype="float32")) as model:
        is_reranker = "reranker" in case
        got = (
            model.rerank(INPUTS["query"], INPUTS["documents"])
            if is_reranker
            else model.embed(INPUTS["texts"][:2])
        )
    assert tiny.error(got, EXPECTED[case]) < tolerance(case, folder)


@pytest.mark.parametrize("family", mostly_slow(cases.ADAPTED))
def test_llama_cpp_applies_an_adapter(family, tmp_path):
    by_llama_cpp = load_file(cases.DATA / "exports/adapters.safetensors")
    peft, file = cases.export_adapter(family, tmp_path)
    base = cases.export_base(family, tmp_path)
    assert cases.digest(file) == by_llama_cpp[f"{family}.digest"].tobytes()
    with jaxq.load(base, dtype="float32", context=256, adapters=peft) as model:
        got = model.logits(cases.IDS)[ROWS]
    assert tiny.error(by_llama_cpp[f"{family}.base"], by_llama_cpp[family]) > 0.1
    assert tiny.error(got, by_llama_cpp[family]) < 2e-3
