"""Training a LoRA on a tiny packed model, and reading its data."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import jaxq
from jaxq import JaxqError
from jaxq.cli import main
from jaxq.formats import open_checkpoint
from jaxq.formats.adapters import open_adapter
from jaxq.models.language.decoder import Decoder
from jaxq.models.layers.adapters import LowRank, with_updates
from jaxq.training import journal
from jaxq.training.data.corpus import Corpus
from jaxq.training.decoder_parts import DecoderParts
from jaxq.training.finetuning import batches, lora
from jaxq.training.finetuning.losses import Loss
from jaxq.training.finetuning.rows import Row, read_dataset
from tests.models.tiny import DECODERS, error
from tests.training import tiny

ADAPTERS = DECODERS.parent / "adapters"
CHATS = [{"prompt": tiny.text(2, seed), "completion": "yes!"} for seed in range(40)]
PREFERENCE = {"prompt": "q", "chosen": "yes", "rejected": "no"}
SETTINGS = {"rank": 2, "steps": 30, "learning_rate": 0.03}

heavy = pytest.mark.heavy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="module")
def model(folder):
    return jaxq.load(folder, "q4_0")


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("a run") / "adapter"
    return jaxq.finetune(model, CHATS, out, **SETTINGS), out


def factors_of(out):
    return load_file(out / "adapter_model.safetensors")


@heavy
def test_a_packed_model_learns_a_reply_and_stays_as_it_was(folder, model, trained):
    adapted, out = trained
    question = [{"role": "user", "content": "day town"}]
    assert adapted.generate(question, max_tokens=5) == " yes!" != model.generate(question, max_tokens=5)
    assert jaxq.load(folder, "q4_0", adapters=out).generate(question, max_tokens=5) == " yes!"
    report = json.loads(out.with_name("adapter.report.json").read_bytes())
    assert report["rows"] == {"training": 38, "held_out": 2, "left_out": 0, "divided": 0}
    assert (
        report["held_out_loss"]["30"] < report["held_out_loss"]["0"] / 4
        and len(report["training_loss"]) == 30
    )
    assert sorted(path.name for path in out.parent.iterdir()) == ["adapter", "adapter.report.json"]


@heavy
def test_an_adapter_trained_without_out_is_saved_afterwards(model, trained, tmp_path):
    (data := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, CHATS)))
    tuned = jaxq.finetune(model, data, **SETTINGS)
    tuned.save(tmp_path / "later")
    jax.tree.map(np.testing.assert_array_equal, factors_of(tmp_path / "later"), factors_of(trained[1]))
    for name, message in {"later": "exists", "merged.holo": "as a folder", data.name: "the input"}.items():
        with pytest.raises(JaxqError, match=message):
            tuned.save(tmp_path / name, overwrite=name == data.name)


@heavy
@pytest.mark.parametrize(
    ("data", "out"), [("chats.jsonl", "chats.jsonl"), ("chats.jsonl", "link"), ("a.report.json", "a")]
)
def test_no_output_replaces_the_data(model, tmp_path, data, out):
    (tmp_path / data).write_text(text := json.dumps(CHATS))
    (tmp_path / "link").symlink_to(data)
    with pytest.raises(JaxqError, match="would replace the input"):
        jaxq.finetune(model, tmp_path / data, tmp_path / out, overwrite=True, **SETTINGS)
    assert (tmp_path / data).read_text() == text


@heavy
def test_a_row_beyond_the_models_context_stops_a_run_with_default_settings(model):
    with pytest.raises(JaxqError, match=r"1 of 41 rows are longer .* data\[40\].*give --context 64"):
        jaxq.finetune(model, [*CHATS, {"prompt": "x" * 70, "completion": "y"}], **SETTINGS)


@heavy
def test_the_default_context_fits_the_rows(tmp_path):
    model = jaxq.load(tiny.write_model(tmp_path / "model", max_position_embeddings=4096))
    rows = [{"prompt": "x" * 2100, "completion": "y"}] * 3 + CHATS[:2]
    jaxq.finetune(model, rows, tmp_path / "out", steps=0, batch=1, rank=1)
    report = json.loads((tmp_path / "out.report.json").read_bytes())
    assert report["rows"] == {"training": 4, "held_out": 1, "left_out": 0, "divided": 0}


@heavy
def test_peft_gave_the_same_logits_with_an_adapter_of_this_form(folder, trained):
    expected, stored = load_file(ADAPTERS / "expected.safetensors"), ADAPTERS / "trained"
    model = jaxq.load(folder, dtype="float32", adapters={"own": stored})
    assert error(model.logits(expected["ids"], adapter="own"), expected["trained"]) < 1e-4
    assert error(model.logits(expected["ids"]), expected["trained"]) > 0.05
    old, new = (json.loads((one / "adapter_config.json").read_bytes()) for one in (stored, trained[1]))
    assert old == new and new["base_model_name_or_path"] == "tiny"
    assert jax.tree.map(np.shape, factors_of(stored)) == jax.tree.map(np.shape, factors_of(trained[1]))


@heavy
def test_a_stopped_command_resumes_to_the_same_adapter(folder, trained, tmp_path, monkeypatch, capsys):
    (data := tmp_path / "my chats.jsonl").write_text("\r\n\r\n".join(map(json.dumps, CHATS)), "utf-8-sig")
    flags = [f"--data={data}", "--quantize=q4_0", "--rank=2", "--steps=30", "--learning-rate=0.03"]
    command, save = ["finetune", str(folder), str(tmp_path / "out"), *flags], journal.Journal._save

    def save_and_stop(self, name, tree):
        save(self, name, tree)
        if name == "training-2":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(journal, "_SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(journal.Journal, "_save", save_and_stop)
        main(command)
    assert "Step 0 of 30: the held-out loss is" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="0"):
        main(command)
    assert "Step 0 " not in capsys.readouterr().err
    jax.tree.map(np.testing.assert_array_equal, factors_of(tmp_path / "out"), factors_of(trained[1]))


@pytest.mark.slow
def test_training_goes_on_from_an_adapter_and_keeps_its_template(folder, trained, tmp_path):
    earlier, steps = Path(shutil.copytree(trained[1], tmp_path / "earlier")), []
    template = trained[0].tokenizer.vocabulary.chat_template + "{# its own #}"
    (earlier / "chat_template.jinja").write_text(template)
    model, settings = jaxq.load(folder, "q4_0", adapters=earlier), {"steps": 2, "learning_rate": 1e-9}
    later = jaxq.finetune(
        model, CHATS, tmp_path / "later", validation=CHATS[:3], on_step=steps.append, **settings
    )
    report = json.loads((tmp_path / "later.report.json").read_bytes())
    assert report["rows"] == {"training": 40, "held_out": 3, "left_out": 0, "divided": 0}
    assert [(one.step, one.steps, one.loss, one.held_out_loss) for one in steps] == [
        (step, 2, report["training_loss"][step - 1], report["held_out_loss"][str(step)]) for step in (1, 2)
    ]
    for name, factor in factors_of(earlier).items():
        np.testing.assert_allclose(factors_of(tmp_path / "later")[name], factor, atol=1e-7)
    assert (tmp_path / "later" / "chat_template.jinja").read_text() == template
    assert later.tokenizer.vocabulary.chat_template == template
    with pytest.raises(JaxqError, match="rank is 4, but the adapter to go on from has 2"):
        jaxq.finetune(model, CHATS, rank=4)
    with pytest.raises(JaxqError, match="would replace the input"):
        jaxq.finetune(model, CHATS, earlier, overwrite=True)


def test_an_adapter_of_several_ranks_and_scales_starts_as_it_is():
    base = open_checkpoint(DECODERS / "mistral")
    updates, parts = (
        open_adapter(str(ADAPTERS / "patterns"), base).updates,
        DecoderParts.of(Decoder(base.config)),
    )
    with pytest.raises(JaxqError, match="jaxq trains only the blocks' layers"):
        lora.factors_of(parts, updates, 5, 2.0)
    updates = {name: update for name, update in updates.items() if ".layers." in name}
    assert len({(update.rank, update.scale) for update in updates.values()}) > 2
    for name, (down, up) in parts.joined([*lora.factors_of(parts, updates, 5, 2.0), {}]).items():
        own = updates[name]
        assert len(down) == 5 and error(2 * up @ down, own.scale * own.up.read() @ own.down.read()) < 1e-6


@heavy
def test_preferences_have_trls_loss_at_each_step(folder):
    expected, steps = json.loads((ADAPTERS / "dpo.json").read_bytes()), []
    options = {"dtype": "float32", "adapters": ADAPTERS / "trained", "chat_template": expected["template"]}
    rows = expected["rows"]
    model = jaxq.load(folder, **options)
    jaxq.finetune(model, rows, validation=rows, on_step=steps.append, **expected["settings"])
    *losses, last = expected["losses"]
    assert last < losses[0] - 0.2
    assert [one.loss for one in steps] == pytest.approx(losses, rel=1e-3)
    assert steps[-1].held_out_loss == pytest.approx(last, rel=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("gemma4-e", marks=heavy),
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3.5-moe", "gpt-oss", "phi3")),
    ],
)
def test_gradients_by_blocks_and_in_passes_are_those_of_the_whole(name, monkeypatch):
    module, generator = jaxq.load(DECODERS / name, "q8_0", "float32").module, np.random.default_rng(0)
    parts = DecoderParts.of(module)
    factors = jax.tree.map(
        lambda a: generator.normal(0, 0.05, a.shape).astype("f"), lora.new_factors(parts, 2, (), seed=0)
    )
    rows = [Row.of(generator.integers(100, size=size).tolist(), [(3, size)]) for size in (33, 20)]
    [whole] = batches.passes(rows, 2, 0.1, None)

    def loss(factors):
        named = parts.joined([*factors, {}])
        adapted = with_updates(
            module, {layer: [LowRank(*own, np.float32(1.5))] for layer, own in named.items()}
        )
        surprises = optax.softmax_cross_entropy_with_integer_labels(
            adapted(whole.ids), whole.targets.reshape(2, -1)
        )
        return (whole.weights * surprises).sum()

    expected = jax.jit(jax.value_and_grad(loss))(factors)
    monkeypatch.setattr(batches, "_TOKENS_A_PASS", 32)
    by_blocks = Loss(parts, lora.Adapting(1.5), 2, None)
    in_passes = [by_blocks.value_and_gradients(factors, one) for one in by_blocks.examples(rows, 0.1)]
    total, gradients = jax.tree.map(np.add, *in_passes)
    flat = [
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(one)]) for one in (gradients, expected[1])
    ]
    assert total == pytest.approx(float(expected[0]), rel=1e-5) and error(*flat) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("rows", [CHATS, [PREFERENCE | {"prompt": one["prompt"]} for one in CHATS]])
def test_a_mesh_trains_as_one_device_does(folder, tmp_path, rows):
    for name, mesh in {"one": None, "four": "tensor=2,data=2"}.items():
        jaxq.finetune(jaxq.load(folder, "q4_0", "float32", mesh), rows, tmp_path / name, rank=2, steps=4)
    for layer, factor in factors_of(tmp_path / "one").items():
        assert error(factors_of(tmp_path / "four")[layer], factor) < 0.02


def learned_texts(model, rows, context=64):
    dataset = read_dataset(model, Corpus(rows), context)
    return [model.tokenizer.decode(row.ids[row.is_learned]) for own in dataset.records for row in own]


def with_template(model, template, monkeypatch):
    monkeypatch.setattr(model.prompts, "template", type(model.prompts.template)(model.tokenizer))
    model.prompts.template.source = template + "{% if add_generation_prompt %}[assistant]{% endif %}"


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def test_only_the_assistants_tokens_are_learned(model, monkeypatch):
    with_template(model, "{% for m in messages %}[{{ m.role }}]{{ m.content }}.{% endfor %}", monkeypatch)
    unweighted = turns("a", "b", "c", "d")
    unweighted[1]["weight"] = 0
    rows = [
        {"messages": turns("a", "b", "c", "d", "e")},
        {"messages": unweighted},
        {"prompt": "q", "completion": "r"},
    ]
    assert learned_texts(model, rows) == ["b.d.", "d.", "r."]
    with pytest.raises(JaxqError, match=r"data\[1\] has no reply to learn"):
        learned_texts(model, [rows[0], {"messages": turns("a")}])


def test_a_turn_that_the_template_rewrites_later_is_learned_as_the_last(model, monkeypatch):
    text = "{{ m.content if loop.last else m.content.split('|')[-1] }}"
    with_template(model, "{% for m in messages %}[{{ m.role }}]" + text + "{% endfor %}", monkeypatch)
    assert learned_texts(model, [{"messages": turns("a", "so|b", "c", "thus|d")}]) == ["so|b", "thus|d"]


def test_a_context_that_is_asked_for_leaves_out_a_few_rows_and_divides_prose(model):
    rows = [CHATS[0], {"prompt": "x" * 70, "completion": "y"}, {"text": tiny.text(30)}]
    with pytest.warns(jaxq.JaxqWarning, match=r"1 of 3 rows .* data\[1\], and are left out"):
        first, *pieces = learned_texts(model, rows)
    assert "yes!" in first and len(pieces) > 1 and "".join(pieces) == tiny.text(30)[1:]
    with pytest.raises(JaxqError, match="2 of 3 rows are longer"):
        learned_texts(model, [rows[0], rows[1], rows[1]])


def test_every_row_comes_once_in_each_epoch():
    rows = [Row.of([size] * size, [(1, size)]) for size in np.random.default_rng(0).permutation(90) + 2]
    stream = batches.shuffled_batches(rows, 4, seed=0)
    for _ in range(2):
        epoch = [example for _ in range(23) for example in batches.passes(next(stream), 4, 1.0, None)]
        learned = np.concatenate([one.targets[one.weights.ravel() > 0] for one in epoch])
        assert np.bincount(learned).tolist() == [0, *range(91)]
        assert {one.ids.shape[1] for one in epoch} == {32, 48, 64, 96}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rank": 0}, "rank is 0"),
        ({"steps": 1, "epochs": 1}, "give one"),
        ({"learning_rate": -1}, "learning_rate is -1"),
        ({"lr": 1}, "no setting 'lr'"),
        ({"targets": "q_proj, query"}, "targets has 'query': choose from"),
        ({"context": 65}, "holds 64"),
        ({"data": CHATS[:1]}, "give at least two"),
        ({"data": [CHATS[0], {"messages": 3}]}, r"data\[1\]: messages is int"),
        ({"beta": 0.1}, "beta is 0.1, but the data has no chosen"),
        ({"on_step": 3}, "on_step is int"),
        ({"validation": []}, "the validation data has no row"),
        ({"validation": [PREFERENCE]}, "only one of the data and the validation data"),
        ({"data": [*CHATS, PREFERENCE]}, r"data\[40\] has chosen and rejected, and data\[0\] does not"),
        ({"model": "a name"}, "give what jaxq.load returns"),
    ],
)
def test_mistakes_are_refused_before_any_work(model, tmp_path, arguments, message):
    with pytest.raises(JaxqError, match=message):
        jaxq.finetune(**{"model": model, "data": CHATS, "out": tmp_path / "out"} | arguments)
    assert not list(tmp_path.iterdir())
