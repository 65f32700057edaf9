"""The manual is true: its examples run, its commands parse, and its links, paths and signatures exist.

Tiny local models stand in for those that the examples name, and a server of the tests' own for theirs.
"""

import ast
import functools
import importlib.util
import inspect
import pkgutil
import re
import shlex
import textwrap
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import typer
from markdown_it import MarkdownIt
from PIL import Image

import jaxq
from jaxq import cli
from tests.image import references, seeded_files
from tests.kernels.quick import compiled_quickly
from tests.media import seeing
from tests.serve.in_process import ScriptedServer
from tests.text.scripted import scripted_model
from tests.training.tiny import text

ROOT = Path(__file__).parents[1]
DATA = Path(__file__).parent / "data"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("benchmarks/README.md")]
SOURCE_FOLDERS = ("jaxq", "kernels", "models", "configs", "tests", "benchmarks", "deploy", "docs", ".ci")
OTHER_PROJECTS_FILES = {"convert_lora_to_gguf.py"}

# Examples that train, or that see or make pictures, take too long for every run.
COSTLY = re.compile(r"jaxq\.calibrate|jaxq\.finetune|jax\.grad|FLUX|Qwen-Image|SmolVLM")
# These frameworks are not installed, and some would take an address from the environment.
# So their examples are only parsed.
NOT_RUN = re.compile(r"^from (agents|pydantic_ai|langchain|llama_index)", re.MULTILINE)
EXAMPLES_ADDRESS = re.compile(r"http://(127\.0\.0\.1|localhost):\d+")


@functools.cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, language):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == language]


def inline(page, *types):
    return [child for token in tokens(page) for child in token.children or () if child.type in types]


def each_page(pages=PAGES):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


# Python examples


def stand_in(source):
    """The tiny model or part that takes the place of `source`."""
    models = {
        "ms-marco": DATA / "embeddings" / "retrieval" / "bert-reranker",
        "MiniLM": DATA / "embeddings" / "bert",
        "FLUX.1": DATA / "flux-tiny",
        "Qwen-Image-Edit": DATA / "qwen-image-edit-tiny",
        "qwen_image_edit": DATA / "qwen-image-edit-tiny" / "transformer",
        "Qwen-Image": DATA / "qwen-image-tiny",
        "SmolVLM": seeing.path("smolvlm"),
        "SmolLM2": DATA / "one-bit-tiny" / "mlx",
        "smol-": DATA / "one-bit-tiny" / "model-Q1_0.gguf",
    }
    [path, *_] = [path for name, path in models.items() if name in source]
    return path


def adapter_stand_in(source):
    if not source.endswith(".safetensors"):
        return "orders"  # The page on adapters trains it first.
    return seeded_files.write_loras(references.shared_folder("qwen"), seeded_files.qwen_loras())["comfy"]


@pytest.fixture
def small_world(monkeypatch, tmp_path):
    """A folder with the files that examples name, in which every model is tiny and all work is short."""
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(text(400), encoding="utf-8")
    Path("chats.jsonl").write_text('{"prompt": "Plums", "completion": "ORDER"}\n' * 4, encoding="utf-8")
    for name in ("photo.png", "harbour.jpg", "house.png", "door.png"):
        Image.new("RGB", (32, 32), "white").save(name)
    load, draw, loaded = jaxq.load, jaxq.ImageModel.generate, []

    def load_tiny(source, **options):
        for name, replace in {"adapters": adapter_stand_in, "parts": stand_in}.items():
            if name in options:
                options[name] = {key: replace(value) for key, value in options[name].items()}
        if "smol" in source.lower():
            options["context"] = 1024  # Random weights never stop by themselves.
        loaded.append(load(stand_in(source), **options))
        return loaded[-1]

    def draw_small(model, *arguments, **options):
        return draw(model, *arguments, **options | {"height": 32, "width": 32, "steps": 2})

    monkeypatch.setattr(jaxq, "load", load_tiny)
    monkeypatch.setattr(jaxq.ImageModel, "generate", draw_small)
    monkeypatch.setattr(jaxq, "calibrate", functools.partial(jaxq.calibrate, steps=1, samples=4, context=16))
    for name in ("finetune", "fold"):
        monkeypatch.setattr(jaxq, name, functools.partial(getattr(jaxq, name), steps=1))
    with compiled_quickly():
        yield
    for model in loaded:
        model.close()


@pytest.fixture
def address(page, small_world):
    """A server with the models that the page's examples ask for. A scripted one has every other name."""
    sources = {"smol": "SmolLM2", "minilm": "MiniLM", "flux": "FLUX.1"}
    sources["cross-encoder/ms-marco-MiniLM-L6-v2"] = "ms-marco"
    examples = "".join(one for one in blocks(page, "python") if not NOT_RUN.search(one))
    others = {name: jaxq.load(source) for name, source in sources.items() if f'"{name}"' in examples}
    with ScriptedServer(scripted_model(), aliases={"*": None}, others=others) as server:
        yield f"http://127.0.0.1:{server.port}"


def attention_inputs():
    """The arrays that the examples of attention leave to the reader."""
    q = k = v = jnp.ones((1, 4, 2, 32))
    x, w, b = np.ones((1, 4, 48), np.uint8), np.ones((48, 144), np.int8), np.zeros(144, np.float32)
    scales, ends, past = np.ones(144, np.float32), np.array([6]), np.zeros((2, 1, 12, 2, 4), np.float32)
    return {"q": q, "k": k, "v": v, "x": x, "w": w, "b": b, "scales": scales, "ends": ends, "past": past}


def with_examples(page):
    is_costly = COSTLY.search("".join(blocks(page, "python")))
    return pytest.param(page, marks=pytest.mark.slow if is_costly else pytest.mark.heavy)


@each_page([with_examples(page) for page in PAGES if blocks(page, "python")])
def test_the_python_examples_run(page, small_world, request):
    """A page's examples run in order, and share their names."""
    names = {"jaxq": jaxq} | (attention_inputs() if page.stem == "attention" else {})
    if page.stem == "formats":
        jaxq.load("smol-rtn.gguf").save("smol-orbax")
    for example in blocks(page, "python"):
        ast.parse(example)
        if NOT_RUN.search(example):
            continue
        assert "://" not in EXAMPLES_ADDRESS.sub("", example).replace("gs://;", ""), "it would call elsewhere"
        if EXAMPLES_ADDRESS.search(example):
            example = EXAMPLES_ADDRESS.sub(request.getfixturevalue("address"), example)
        exec(compile(example, page.name, "exec"), names)


# Commands


@functools.cache
def command(name):
    app = typer.Typer(add_completion=False)
    app.command(name)(pkgutil.resolve_name(cli._COMMANDS[name]))
    return typer.main.get_command(app)


def jaxq_arguments(script):
    """The arguments of each `jaxq` command in a shell script, also inside another's `--command='...'`."""
    starts = r"(?:^|&& |\| |/bin/)jaxq (?=[a-z])|python -m jaxq(?: |\.(?=serve))"
    for line in textwrap.dedent(script).replace("\\\n", " ").splitlines():
        if start := re.search(starts, line):
            rest = line[start.end() :].removesuffix("'" if "--command='" in line else "")
            yield shlex.split(re.split(r" (?:&&|[&|<>])(?: |$)", rest)[0], comments=True)


def parse(arguments):
    command(arguments[0]).make_context(arguments[0], arguments[1:])


@each_page()
def test_the_commands_parse(page):
    for script in blocks(page, "sh"):
        for arguments in jaxq_arguments(script):
            parse(arguments)


@each_page()
def test_commands_in_the_text_name_real_flags(page):
    for code in inline(page, "code_inline"):
        if named := re.match(r"jaxq ([a-z]+)\b", code.content):
            flags = {flag for one in command(named[1]).params for flag in (*one.opts, *one.secondary_opts)}
            assert set(re.findall(r"--[a-z-]+", code.content)) <= flags | {"--help"}, code.content


def test_a_wrong_command_is_found_and_refused():
    script = (
        "pip install . && .venv/bin/python -m jaxq.serve --port 1  # no --flag\njaxq eval M \\\n  --dat x"
    )
    good, bad = jaxq_arguments(script)
    assert good == ["serve", "--port", "1"]
    parse(good)
    with pytest.raises(typer.TyperException, match="--dat"):
        parse(bad)


# Links and paths


def anchors(page):
    """As GitHub makes them from the headings."""
    found = tokens(page)
    headings = [found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the repository."""
    for link in inline(page, "link_open", "image"):
        target = link.attrs.get("href") or link.attrs["src"]
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@each_page([*PAGES, *ROOT.glob("CHANGELOG.md")])
def test_links_lead_somewhere(page):
    broken = [(to, at) for to, at in links(page) if not to.exists() or (at and at not in anchors(to))]
    assert not broken


def test_the_readme_leads_to_every_page():
    tutorial = next(ROOT.glob("docs/tutorial/1-*.md"))
    assert set(PAGES[1:]) <= {to for page in (PAGES[0], tutorial) for to, _ in links(page)}


@functools.cache
def source_names():
    return {path.name for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.py")}


@each_page()
def test_named_paths_and_modules_exist(page):
    code = "\n".join([one.content for one in inline(page, "code_inline")] + blocks(page, "sh"))
    folders = "|".join(map(re.escape, SOURCE_FOLDERS))
    paths = re.findall(rf"(?<![\w./~$'-])(?:{folders})/[\w./-]*", code)
    assert not [path for path in paths if "NAME" not in path and not (ROOT / path).exists()]
    assert set(re.findall(r"\w+\.py\b", code)) <= source_names() | OTHER_PROJECTS_FILES
    modules = re.findall(r"python -m ((?:benchmarks|tests)(?:\.[a-z_]+)+)", code)
    assert not [module for module in modules if not importlib.util.find_spec(module)]


# The API reference


def documented_signatures():
    listed = "".join(blocks(ROOT / "docs" / "api.md", "text"))
    return dict(re.findall(r"^(jaxq[\w.]+)(\(.*?\))$", listed, re.MULTILINE | re.DOTALL))


def without_types(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([one.replace(annotation=one.empty) for one in parameters if one.name != "self"])


@pytest.mark.parametrize(("name", "parameters"), documented_signatures().items(), ids=documented_signatures())
def test_the_reference_has_the_real_signature(name, parameters):
    documented = eval(f"lambda {parameters[1:-1]}: None".replace("\n", " "), {"jnp": jnp})
    real = functools.reduce(getattr, name.split(".")[1:], jaxq)
    assert inspect.signature(documented) == without_types(real)


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    public = [*jaxq.__all__, *(f"kernels.{name}" for name in jaxq.kernels.__all__)]
    assert not [name for name in public if not re.search(rf"jaxq\.{name}\b", reference)]
