"""Folding an adapter into a tiny packed model."""

import json
import shutil

import gguf
import jax
import numpy as np
import pytest
from flax import nnx

import jaxq
from jaxq import JaxqError
from jaxq.cli import main
from jaxq.formats import open_checkpoint
from jaxq.models.layers.basic import Linear
from jaxq.training import journal
from jaxq.training.finetuning import gains
from jaxq.training.taps import with_values
from tests.formats.samples import write_gguf
from tests.models.tiny import DECODERS, error
from tests.training import tiny
from tests.training.test_gradients import COLUMNS, KINDS, ROWS, random_weight

ADAPTERS = DECODERS.parent / "adapters"
CHATS = [{"prompt": tiny.text(2, seed), "completion": "yes!"} for seed in range(40)]
QUESTION = [{"role": "user", "content": "day town"}]

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "tiny")


def tensors_of(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def assert_same_types(folded, base):
    new, old = (
        {name: (t.tensor_type, t.n_bytes) for name, t in tensors_of(one).items()} for one in (folded, base)
    )
    assert new == old


@pytest.mark.parametrize("kind", KINDS)
def test_a_gain_multiplies_the_weights_of_its_group(kind):
    weight, floats, dense = random_weight(kind)
    block = with_values(nnx.Dict(proj=Linear(COLUMNS, ROWS)), {"proj.weight": weight})
    [zeros] = gains.first_gains(block).values()
    gain = np.random.default_rng(0).normal(0, 0.1, zeros.shape).astype(np.float32)
    grown = gains.stored_values(block, {"proj.weight": gain})["proj.weight"]
    assert (
        error(
            jax.jit(type(grown).unpack)(grown), dense(floats) * (1 + gain).repeat(COLUMNS // gain.shape[1], 1)
        )
        < 1e-6
    )


@slow
@pytest.mark.parametrize("scheme", ["q4_0", "ternary", "1bit"])
def test_the_reply_survives_in_a_file_of_the_bases_types_and_codes(tmp_path, scheme):
    sizes = (
        {} if scheme == "q4_0" else {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
    )
    (recipe := tmp_path / "recipe.toml").write_text(f'default = "{scheme}"')
    jaxq.load(tiny.write_model(tmp_path / "tiny", **sizes), recipe).save(base := tmp_path / "base.gguf")
    model, out = jaxq.load(base), tmp_path / "folded.gguf"
    tuned = jaxq.finetune(model, CHATS, rank=2, steps=30, learning_rate=0.03)
    folded = jaxq.fold(tuned, CHATS, out, steps=100, learning_rate=0.1)
    assert folded.generate(QUESTION, 5) == " yes!" != model.generate(QUESTION, 5)
    # The `gguf` package does not know the ternary type, Q2_0.
    old, new = ({name: t.spec for name, t in open_checkpoint(one).tensors.items()} for one in (base, out))
    assert new == old
    before, after = (
        open_checkpoint(one).tensors["model.layers.0.mlp.up_proj.weight"].read() for one in (base, out)
    )
    assert np.array_equal(before.codes, after.codes) and not np.array_equal(before.scales, after.scales)
    losses = json.loads((tmp_path / "folded.gguf.report.json").read_bytes())["held_out_loss"]
    assert losses["100"] < losses["0"] / 10


@slow
def test_the_reported_divergence_is_that_of_the_file_from_the_adapted_model(tmp_path):
    """This adapter also updates the embedding and the head."""
    model = jaxq.load(DECODERS / "mistral", "q8_0", "float32", adapters=ADAPTERS / "patterns")
    ids, steps = np.random.default_rng(0).integers(90, size=24), []
    model.tokenizer = jaxq.load(tiny.write_model(tmp_path / "bytes")).tokenizer
    text = model.tokenizer.decode(ids)
    with pytest.warns(jaxq.JaxqWarning, match="of the adapter's effect"):
        jaxq.fold(model, [text], tmp_path / "out", validation=[text], steps=2, batch=1, on_step=steps.append)
    expected, got = (
        jax.nn.log_softmax(one.logits(ids[:-1]))
        for one in (model, jaxq.load(tmp_path / "out", dtype="float32"))
    )
    assert steps[-1].held_out_loss == pytest.approx(
        float((np.exp(expected) * (expected - got)).sum(-1).mean()), rel=1e-4
    )
    assert steps[-1].held_out_loss < steps[0].loss


@slow
@pytest.mark.filterwarnings("ignore:the folded model")
def test_each_type_of_gguf_stays_as_it_is(tmp_path):
    base = write_gguf(
        tmp_path / "base.gguf", ["Q8_0", "Q4_K", "Q6_K", "TQ2_0", "Q1_0", "Q4_1", "IQ4_XS", "Q2_K"]
    )
    rows = [tiny.text(4, seed) for seed in range(3)]
    tuned = jaxq.finetune(jaxq.load(base), rows, rank=1, steps=1, learning_rate=0.01)
    jaxq.fold(tuned, rows, tmp_path / "folded.gguf", steps=1)
    assert_same_types(tmp_path / "folded.gguf", base)
    old, new = tensors_of(base), tensors_of(tmp_path / "folded.gguf")
    assert [name for name in old if np.array_equal(old[name].data, new[name].data)] == [
        "token_embd.weight",
        "output_norm.weight",
    ]


@slow
@pytest.mark.filterwarnings("ignore:the folded model")
def test_a_stopped_command_resumes_to_the_same_file_with_the_adapters_template(folder, tmp_path, monkeypatch):
    (data := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, CHATS)))
    adapter, template = tmp_path / "adapter", "{% for m in messages %}{{ m.content }}:{% endfor %}"
    (shutil.copytree(ADAPTERS / "trained", adapter) / "chat_template.jinja").write_text(template)
    flags = [f"--data={data}", f"--adapter={adapter}", "--quantize=q4_0", "--steps=4"]

    def save_and_stop(self, name, step, state):
        save(self, name, step, state)
        raise KeyboardInterrupt

    save = journal.Journal.save_now_and_then
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(journal, "_SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(journal.Journal, "save_now_and_then", save_and_stop)
        main(["fold", str(folder), str(tmp_path / "a.gguf"), *flags])
    assert (tmp_path / "a.gguf.unfinished").exists()
    for name in ("a.gguf", "b.gguf"):
        with pytest.raises(SystemExit, match="0"):
            main(["fold", str(folder), str(tmp_path / name), *flags])
    resumed, whole = (tensors_of(tmp_path / name) for name in ("a.gguf", "b.gguf"))
    assert all(np.array_equal(resumed[name].data, whole[name].data) for name in whole)
    assert open_checkpoint(tmp_path / "a.gguf").vocabulary.chat_template == template


@slow
@pytest.mark.filterwarnings("ignore:the folded model")
def test_a_mesh_folds_as_one_device_does(folder):
    one, four = (
        jaxq.fold(jaxq.load(folder, "q4_0", "float32", mesh, adapters=ADAPTERS / "trained"), CHATS, steps=3)
        for mesh in (None, "tensor=2,data=2")
    )
    base, ids = jaxq.load(folder, "q4_0", "float32"), list(range(20))
    assert error(four.logits(ids) - base.logits(ids), one.logits(ids) - base.logits(ids)) < 0.05


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"adapters": None}, {}, "nothing to fold"),
        ({"quantize": None}, {}, "no quantized layer"),
        ({}, {"rank": 4}, "fold has no setting 'rank'"),
        ({"quantize": "fp8"}, {}, "GGUF cannot hold"),
    ],
)
def test_mistakes_are_refused_before_any_work(folder, tmp_path, options, arguments, message):
    model = jaxq.load(folder, **{"quantize": "q4_0", "adapters": ADAPTERS / "trained"} | options)
    with pytest.raises(JaxqError, match=message):
        jaxq.fold(model, CHATS, tmp_path / "out.gguf", **arguments)
    assert not list(tmp_path.iterdir())
