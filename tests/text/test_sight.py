"""Pictures through `model.chat`, against transformers."""

import base64
import gc
import io
import json
import shutil
import warnings
import weakref

import jax
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from safetensors.numpy import load_file, save_file

import jaxq
from jaxq import JaxqError, JaxqWarning
from jaxq.cli import main
from jaxq.errors import ContextLengthError
from jaxq.formats.mtp.tensors import abstract_head
from jaxq.media import vision
from jaxq.models.parameters import named_parameters
from jaxq.text.chat import pictures
from jaxq.text.chat.conversation import Chat
from tests.engine.helpers import randomized
from tests.kernels.quick import compiled_quickly
from tests.media import seeing

QWEN_PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"
PLAIN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content + '' }}<|im_end|>\n{% endfor %}"
)


def load(name, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* holds an audio tower", JaxqWarning)
        return jaxq.load(seeing.path(name), **{"dtype": "float32", "context": 2048} | options)


@pytest.fixture(autouse=True, scope="module")
def quickly():
    with compiled_quickly():
        yield


@pytest.fixture(scope="module")
def qwen():
    with load("qwen3-vl") as model:
        yield model


def asking(*parts):
    return [
        {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}
    ]


def shown(colour="red", size=(64, 64)):
    return {"type": "image", "image": Image.new("RGB", size, colour)}


def png(colour="red", size=(64, 64)):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def linked(url, **options):
    return {"type": "image_url", "image_url": {"url": url, **options}}


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def request_of(model, messages, **options):
    return model.conversation().turns(Chat(messages=messages, **options))[0].request


def assert_as_transformers(model, name, **options):
    for chat in range(2):
        expected = seeing.expected(name, chat)
        assert request_of(model, seeing.messages(chat)).prompt == expected["ids"].tolist()
        count = len(expected["greedy"])
        reply = model.chat(seeing.messages(chat), max_tokens=count, ignore_eos=True, logprobs=0, **options)
        # In this family, transformers' `generate` takes another mask than the one that gave the logits.
        if name != "gemma4-unified":
            assert [score.token for score in reply.logprobs] == expected["greedy"].tolist()
        logits = expected["logits"][-1].astype(float)
        logits = logits[: model.engine.vocab_size]  # llama.cpp's converter cuts Gemma's to the tokenizer's.
        logprob = logits.max() - np.logaddexp.reduce(logits)
        assert reply.logprobs[0].token == logits.argmax()
        assert reply.logprobs[0].logprob == pytest.approx(logprob, abs=1e-4)


def test_two_chats_that_differ_in_their_pictures_give_transformers_reply(qwen):
    assert_as_transformers(qwen, "qwen3-vl")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["", "-gguf"])
@pytest.mark.parametrize("name", seeing.FAMILIES)
def test_every_family_gives_transformers_replies(name, form):
    with load(name + form) as model:
        assert_as_transformers(model, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"speculate": "ngram"}, {"speculate": "itself"}, {"mesh": "tensor=2"}], ids=str
)
def test_pictures_go_with_speculation_and_meshes(options):
    if options.get("speculate") == "itself":
        options = {"speculate": seeing.path("qwen3-vl")}
    with load("qwen3-vl", **options) as model:
        assert_as_transformers(model, "qwen3-vl")


@pytest.mark.slow
def test_pictures_go_with_a_multi_token_head(tmp_path):
    head = randomized(abstract_head(seeing.opened(seeing.path("qwen3.5")).config))
    tensors = {f"mtp.{name}": np.asarray(value) for name, value in named_parameters(head).items()}
    save_file(tensors, tmp_path / "mtp.safetensors")
    with load("qwen3.5", parts={"mtp": tmp_path / "mtp.safetensors"}) as model:
        assert_as_transformers(model, "qwen3.5")
        assert model.engine.speculations[0].drafted


def test_every_way_to_give_a_picture_gives_the_same_request(qwen, tmp_path):
    (path := tmp_path / "a picture.png").write_bytes(data := png())
    wrapped = "DATA:image/png;base64," + base64.encodebytes(data).decode().rstrip("=\n")
    sources = [path, str(path), data, io.BytesIO(data), data_url(data)]
    parts = [shown(), linked(data_url(data)), linked(wrapped), {"type": "image", "path": path}]
    parts += [{"type": "image", "image": source} for source in sources]
    digests = {request_of(qwen, asking(part)).pictures[0].digest for part in parts}
    assert len(digests) == 1


def test_generate_takes_pictures_and_a_cached_one_is_not_encoded_again(qwen, monkeypatch):
    expected = qwen.chat(seeing.messages(), max_tokens=4)
    monkeypatch.setattr(vision.Vision, "encode", lambda *_: pytest.fail("it was encoded"))
    assert qwen.generate(seeing.messages(), 4) == expected.text


def test_a_long_queue_prepares_its_pictures_again(qwen, monkeypatch):
    [kept] = request_of(qwen, asking(shown())).pictures
    monkeypatch.setattr(pictures, "_MOST_WAITING_BYTES", 0)
    [again] = request_of(qwen, asking(part := shown())).pictures
    assert (list(again.encode())[-1] == list(kept.encode())[-1]).all()
    part["image"].putpixel((0, 0), (0, 0, 255))
    with pytest.raises(JaxqError, match="changed"):
        list(again.encode())


def test_a_placeholder_typed_as_text_stays_text(qwen):
    request = request_of(qwen, asking(QWEN_PICTURE, shown(), QWEN_PICTURE))
    [picture] = request.pictures
    assert request.prompt.count(qwen.tokenizer.control_ids["<|image_pad|>"]) == picture.length
    assert qwen.tokenizer.decode(request.prompt[picture.stop + 1 :]).startswith(QWEN_PICTURE)


@pytest.mark.parametrize(
    "template", [None, PLAIN_TEMPLATE, "Qwen3.5-4B.jinja", "ollama__qwen38_chat_template.jinja"]
)
def test_pictures_keep_their_places_in_every_role_and_template(template, request):
    if template and template.endswith(".jinja"):
        template = request.getfixturevalue("shared") / "data/published/templates" / template
    calls = [{"id": id, "function": {"name": "look", "arguments": "{}"}} for id in "ab"]
    sizes = [(64, 64 + 8 * i) for i in range(4)]
    contents = [asking(f"<{i}>", shown(size=size), f"</{i}>")[0]["content"] for i, size in enumerate(sizes)]
    messages = [
        {"role": "system", "content": contents[0]},
        {"role": "user", "content": contents[1]},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": contents[3]},
        {"role": "tool", "tool_call_id": "a", "content": contents[2]},
    ]
    with load("qwen3-vl", chat_template=template) as model:
        made = request_of(model, messages)
        text = model.tokenizer.decode(made.prompt)
    assert [picture.grid for picture in made.pictures] == [(8 + i, 8) for i in range(4)]
    for i, picture in enumerate(made.pictures):
        assert f"<{i}><|vision_start|>{'<|image_pad|>' * picture.length}<|vision_end|></{i}>" in text


def test_a_template_that_reads_only_parts_is_given_text_as_parts():
    template = (
        "{% for m in messages %}{% for part in m.content %}"
        "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}"
        "{% endfor %};{% endfor %}"
    )
    messages = [*asking(shown(), "What?"), {"role": "assistant", "content": "Red."}, *asking("Why?")]
    with load("smolvlm", chat_template=template) as model:
        assert model.conversation().render(Chat(messages=messages)).text == "<image>What?;Red.;Why?;"


def test_a_budget_and_a_low_detail_make_fewer_tokens():
    def tokens(part, **options):
        return len(model.conversation().tokens(Chat(messages=asking(part), **options)))

    with load("qwen3-vl", picture_tokens=5000) as model:
        url, text = data_url(png(size=(800, 800))), tokens("") + 2
        assert tokens(linked(url)) - text == 70**2
        assert tokens(linked(url, detail="low")) - text == 64**2
        assert tokens(linked(url), picture_tokens=100) - text == 10**2
        with pytest.raises(ContextLengthError, match="--picture-tokens"):
            model.chat(asking(linked(url)))
    with pytest.raises(JaxqError, match="picture_tokens is 3, but a picture takes 16"):
        load("smolvlm", picture_tokens=3)


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (linked("https://example.com/a.png"), "fetches no URL"),
        ({"type": "image", "image": "https://example.com/a.png"}, "fetches no URL"),
        (linked(str(seeing.pictures()[0])), "reads no path"),
        (linked("data:image/png;base64,a*b="), "not valid base64"),
        (linked(data_url(b"%PDF-1.7")), "picture 2 .* is not a PNG"),
        ({"type": "image", "image": "absent.png"}, "cannot read absent.png"),
        ({"type": "image", "image": 3}, "is int"),
        ({"type": "image"}, "is empty"),
        (shown(size=(1, 300)), "crop it"),
        ({"type": "input_audio", "input_audio": {}}, "type 'input_audio', and only text and pictures"),
        ({"type": "video", "video": "a.mp4"}, "type 'video'"),
    ],
)
def test_a_bad_picture_is_refused_before_any_is_decoded(qwen, monkeypatch, part, words):
    monkeypatch.setattr(ImageOps, "exif_transpose", lambda *_: pytest.fail("it was decoded"))
    with pytest.raises(JaxqError, match=words):
        qwen.chat(asking(shown(), part))


def test_too_many_pictures_or_pixels_are_refused_before_any_is_decoded(qwen, monkeypatch):
    monkeypatch.setattr(ImageOps, "exif_transpose", lambda *_: pytest.fail("it was decoded"))
    with pytest.raises(JaxqError, match="more than 256 pictures"):
        qwen.chat(asking(*[shown()] * 257))
    with pytest.raises(JaxqError, match="540,000,000 pixels together"):
        qwen.chat(asking(*[{"type": "image", "image": Image.new("1", (3000, 3000))}] * 60))


def test_the_tower_is_read_for_the_first_picture_and_given_back_on_closing():
    model = load("qwen3-vl")
    model.conversation().tokens(Chat(messages=asking(shown())))
    assert model.sees and model.sight.vision._module is None
    request_of(model, asking(shown()))
    weight = weakref.ref(jax.tree.leaves(model.sight.vision._module)[0])
    model.close()
    gc.collect()
    assert weight() is None


def test_parts_names_a_tower_that_is_not_beside_the_model(tmp_path):
    tower = seeing.path("smolvlm-gguf/mmproj-model.gguf")
    alone = shutil.copy(tower.with_name("model.gguf"), tmp_path)
    with jaxq.load(alone) as model, pytest.raises(JaxqError, match="--part vision=FILE"):
        model.chat(seeing.messages())
    with jaxq.load(alone, parts={"vision": tower}) as model:
        assert request_of(model, seeing.messages()).prompt == seeing.expected("smolvlm")["ids"].tolist()
    with pytest.raises(JaxqError, match="parts are vision and mtp"):
        jaxq.load(alone, parts={"vae": tower})
    (tmp_path / tower.name).write_bytes(tower.read_bytes()[:200])
    with jaxq.load(alone) as model, pytest.raises(JaxqError, match="its vision tower cannot be used"):
        model.chat(seeing.messages())


def test_a_placeholder_that_the_checkpoint_does_not_mark_as_special_stays_text_too(tmp_path):
    folder = shutil.copytree(seeing.path("qwen3-vl"), tmp_path / "model")
    description = json.loads((folder / "tokenizer.json").read_bytes())
    [token] = [one for one in description["added_tokens"] if one["content"] == "<|image_pad|>"]
    token["special"] = False
    (folder / "tokenizer.json").write_text(json.dumps(description))
    with jaxq.load(folder) as model:
        plain, typed = (
            model.conversation().tokens(Chat(messages=asking(shown(), text)))
            for text in ("", "<|image_pad|>")
        )
    assert typed.count(token["id"]) == plain.count(token["id"]) == 64


def test_a_photograph_is_seen_upright(qwen):
    upright, exif = Image.open(seeing.pictures()[0]), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Turn it clockwise to show it.
    upright.rotate(90, expand=True).save(file := io.BytesIO(), "PNG", exif=exif)
    one, other = (request_of(qwen, asking({"type": "image", "image": image})) for image in (upright, file))
    assert one.pictures[0].digest == other.pictures[0].digest


@pytest.mark.parametrize(
    "template", ["google-gemma-4-31B-it.jinja", "ollama__gemma4_e2b_chat_template.jinja"]
)
def test_gemma_4s_templates_show_a_tools_picture(shared, template):
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]}
    messages = [*asking(shown()), call, asking("Taken.", shown("blue"))[0] | {"role": "tool"}]
    with load("gemma4", chat_template=shared / "data/published/templates" / template) as model:
        text = model.tokenizer.decode(model.conversation().tokens(Chat(messages=messages)))
    assert [part.count(f"<|image>{'<|image|>' * 256}<image|>") for part in text.split("Taken.")] == [1, 1]


@pytest.mark.slow
def test_an_adapter_applies_to_pictures_as_if_it_were_merged(tmp_path):
    merged, adapter = shutil.copytree(seeing.path("qwen3-vl"), tmp_path / "merged"), tmp_path / "adapter"
    tensors, random = load_file(merged / "model.safetensors"), np.random.default_rng(0)
    name = next(name for name in tensors if name.endswith("language_model.layers.0.self_attn.v_proj.weight"))
    rows, columns = tensors[name].shape
    down, up = (random.normal(0, 0.3, shape).astype(np.float32) for shape in [(2, columns), (rows, 2)])
    save_file(tensors | {name: tensors[name].astype(np.float32) + up @ down}, merged / "model.safetensors")
    adapter.mkdir()
    layer = f"base_model.model.{name.removesuffix('.weight')}"
    save_file(
        {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}, adapter / "adapter_model.safetensors"
    )
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')

    def scores(model, **options):
        reply = model.chat(seeing.messages(), max_tokens=4, ignore_eos=True, logprobs=0, **options)
        return [score.logprob for score in reply.logprobs]

    with load("qwen3-vl", adapters={"tuned": adapter}) as model, load(merged) as whole:
        assert scores(model) != pytest.approx(scores(whole), abs=1e-2)
        assert scores(model, adapter="tuned") == pytest.approx(scores(whole), abs=1e-4)


@pytest.mark.slow
def test_the_commands_take_pictures(qwen, capsys, monkeypatch, tmp_path):
    def run(*arguments, typed=""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        flags = ["--dtype", "float32", "--context", 2048, "--max-tokens", 4, "--temperature", 0]
        with pytest.raises(SystemExit) as status:
            main(list(map(str, [arguments[0], seeing.path("qwen3-vl"), *arguments[1:], *flags])))
        return status.value.code, *capsys.readouterr()

    first, second = seeing.pictures()[0], shutil.copy(seeing.pictures()[1], tmp_path / "my picture.png")
    parts = [{"type": "image", "image": path} for path in (first, second)]
    expected = qwen.generate(asking(*parts, "What?"), 4) + "\n"
    assert expected != qwen.generate(asking("What?"), 4) + "\n"
    assert run("generate", "What?", "--image", first, "--image", second)[:2] == (0, expected)
    status, out, errors = run("chat", "--image", first, typed=f"/image absent\n/image '{second}'\nWhat?\n")
    assert (status, out) == (0, expected) and "cannot read absent" in errors
