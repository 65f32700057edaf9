"""Finding checkpoints on the hub, through its own library and a server on loopback."""

import json
import threading

import numpy as np
import pytest
from safetensors.numpy import load, save

import jaxq
from jaxq import progress
from jaxq.cli import main
from jaxq.errors import JaxqError, JaxqWarning
from jaxq.formats import locate, open_checkpoint
from jaxq.formats.hub.download import downloads_forbidden, locate_file, update
from jaxq.formats.hub.headers import headers_of
from jaxq.formats.hub.names import HubSource, needed_files, on_hub
from jaxq.runtime.options import LoadOptions
from jaxq.sources import open_source
from tests.formats.hub.hub_server import HubServer
from tests.formats.samples import TINY, assert_same_values, write_gguf
from tests.models.tiny import DECODERS, HEADS

TYPES = ["m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-Q4_0_4_4.gguf", "m.q4_0.gguf", "m-BF16.gguf", "m-UD-Q2_K_XL.gguf"]
DRAFTERS = ["mtp", "dflash", "eagle3", "dspark"]
SHARDS = ["big/m-00001-of-00002.gguf", "big/m-00002-of-00002.gguf"]


@pytest.mark.parametrize(
    ("wanted", "others", "part", "entry"),
    [
        (
            ["config.json", "model.safetensors", "chat_template.jinja"],
            [
                "pytorch_model.bin",
                "consolidated.safetensors",
                "onnx/config.json",
                "step-5/model.safetensors",
                "a.py",
            ],
            "",
            "",
        ),
        (
            ["model_index.json", "text_encoder/model.safetensors", "tokenizer/merges.txt", "vae/config.json"],
            ["flux1-dev.safetensors", "ae.safetensors", "text_encoder/model.fp16.safetensors", "grid.jpg"],
            "",
            "",
        ),
        (["manifest.json", "tokenizer.gguf", "b/sha256_0.gz"], ["m.holo"], "", ""),
        (["m.gguf"], ["README.md", "config.json"], "", "m.gguf"),
        (["a.gguf"], ["b.gguf", "config.json"], "a.gguf", "a.gguf"),
        (SHARDS, ["a.gguf"], SHARDS[0], SHARDS[0]),
        (SHARDS, ["a.gguf"], "big", SHARDS[0]),
        (["m.gguf", "mmproj-m-f16.gguf"], ["imatrix.gguf"], "", "m.gguf"),
        (["m-F16.gguf", "mmproj-m-F16.gguf"], TYPES, "f16", "m-F16.gguf"),
        (["config.json", "model.safetensors", "tokenizer.json"], ["tokenizer.model", "vocab.json"], "", ""),
        (["config.json", "model.safetensors", "tokenizer.model"], ["original/tokenizer.model"], "", ""),
        (["config.json", "model.safetensors", "1_Pooling/config.json"], ["openvino/config.json"], "", ""),
        (["config.json", "quantize_config.json", "gptq_model-4bit.safetensors"], ["quant.py"], "", ""),
        (
            ["config.json", "model.safetensors", "additional_chat_templates/tool_use.jinja"],
            ["a/b.jinja"],
            "",
            "",
        ),
        (["m-Q8_0.gguf"], [f"{kind}-m-Q8_0.gguf" for kind in DRAFTERS], "Q8_0", "m-Q8_0.gguf"),
        (["m-MTP-Q8_0.gguf"], ["MTP/m-Q8_0.gguf", "Q8_0/mtp-m.gguf"], "", "m-MTP-Q8_0.gguf"),
        (["mtp-m.gguf"], ["m.gguf"], "mtp-m.gguf", "mtp-m.gguf"),
        (["lora.safetensors"], ["README.md"], "", ""),
        (["4bit/config.json", "4bit/model.safetensors"], ["8bit/model.safetensors"], "4bit", "4bit/"),
    ],
)
def test_only_the_files_needed(wanted, others, part, entry):
    files, opened = needed_files(wanted + others, part, "owner/name")
    assert (sorted(files), opened) == (sorted(wanted), entry)


@pytest.mark.parametrize(
    ("names", "part", "message"),
    [
        (["a.gguf", "b.gguf"], "", "owner/name:FILE.*a.gguf, b.gguf"),
        (["a.gguf"], "../c.gguf", "no file '../c.gguf'.*a.gguf"),
        (["transformer/0.safetensors", "vae/0.safetensors"], "", "saved by mflux"),
        (["config.json", "pytorch_model.bin"], "", "pickle"),
        (["config.json", "pytorch_model.bin", "2_Dense/model.safetensors"], "", "pickle"),
        (["config.json", "model-00001-of-00002.safetensors"], "", "incomplete.*00002-of-00002"),
        (["pytorch_model.bin"], "pytorch_model.bin", "pickle"),
    ],
)
def test_repositories_that_are_refused(names, part, message):
    with pytest.raises(JaxqError, match=message):
        needed_files(names, part, "owner/name")


@pytest.mark.parametrize(
    ("type_name", "file"),
    [
        ("Q4_K_M", TYPES[0]),
        ("q4_k", TYPES[1]),
        ("Q4_0", TYPES[3]),
        ("Q2_K_XL", TYPES[5]),
        ("UD-Q2_K_XL", TYPES[5]),
    ],
)
def test_a_gguf_is_chosen_by_its_type(type_name, file):
    assert needed_files(TYPES, type_name, "owner/name") == ([file], file)


def test_a_type_finds_all_the_parts_of_a_split_file():
    parts = [f"big/m-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)]
    assert needed_files(TYPES + parts, "Q8_0", "owner/name") == (parts, parts[0])


def test_the_weights_of_replaced_components_are_not_fetched():
    wanted = ["manifest.json", "text_encoder-4bit/model.safetensors", "transformer-packed/config.json"]
    names = [*wanted, "transformer-packed/a.safetensors", "transformer-packed/b.safetensors"]
    assert needed_files(names, "", "owner/name", without=["transformer"]) == (wanted, "")


@pytest.mark.parametrize(
    ("typed", "part", "revision"),
    [
        (" owner/name\n", "", None),
        ("owner/name:Q4_K_M", "Q4_K_M", None),
        ("owner/name@v2:a b.gguf", "a b.gguf", "v2"),
        ("hf.co/owner/name:Q4_K_M", "Q4_K_M", None),
        ("hf://owner/name", "", None),
        ("hf://owner/name:Q4_K_M", "Q4_K_M", None),
        ("hf://models/owner/name@refs/pr/3/big/m.gguf", "big/m.gguf", "refs/pr/3"),
        ("https://huggingface.co/owner/name/", "", None),
        ("huggingface.co/owner/name?library=transformers#usage", "", None),
        ("https://huggingface.co/owner/name?show_file_info=m.gguf", "m.gguf", None),
        ("https://huggingface.co/owner/name/tree/v2/4bit", "4bit", "v2"),
        ("https://huggingface.co/owner/name/blob/main/a%20b.gguf", "a b.gguf", "main"),
        ("HTTPS://HF.CO/owner/name/resolve/refs%2Fpr%2F3/m.gguf?download=true", "m.gguf", "refs/pr/3"),
    ],
)
def test_names_as_people_type_them(typed, part, revision):
    assert on_hub(typed) == HubSource("owner/name", part, revision)


@pytest.mark.parametrize(
    ("source", "revision", "message"),
    [
        ("owner/name@v1", "v2", "'v2'.*'v1': give only one"),
        (TINY, "v2", "not a hub repository"),
        ("random:bonsai-8b", "v2", "not a hub repository"),
        ("https://huggingface.co/datasets/owner/name", None, "not a model's address"),
        ("https://example.com/owner/name", None, "address on the hub"),
    ],
)
def test_names_that_are_refused(source, revision, message):
    with pytest.raises(JaxqError, match=message):
        jaxq.load(source, revision=revision)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HubServer()
    server.revisions = {
        "main": {path.name: path.read_bytes() for path in (TINY / "mlx").iterdir()} | {"model.bin": b"0"},
        "refs/pr/1": {"m-Q1_0.gguf": (TINY / "model-Q1_0.gguf").read_bytes(), "m-Q8_0.gguf": b"0"},
    }
    settings = {
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
    }
    for name, value in settings.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_download_is_shown_once_and_then_works_with_the_hub_out_of_reach(hub, capsys):
    with progress.showing_progress():
        folder = locate("owner/name")
        assert locate("hf://owner/name") == folder
    assert sorted(hub.fetched) == sorted(path.name for path in (TINY / "mlx").iterdir())
    assert capsys.readouterr().err.count("Downloading owner/name") == 1
    hub.shutdown()
    hub.server_close()
    assert open_checkpoint(locate("owner/name")).about["name"] == "name"
    with pytest.raises(JaxqError, match=r"owner/other.*not in the cache.*refused"):
        locate("owner/other")


def test_revisions_are_kept_apart_online_and_offline(hub, monkeypatch):
    hub.revisions["v1"] = hub.revisions["main"]
    asked = [("owner/name", None), ("owner/name", "v1"), ("owner/name:q1_0", "refs/pr/1")]
    asked.append(("owner/name:Q1_0", hub.commit("refs/pr/1")))
    paths = [locate(*one) for one in asked]
    assert [open_checkpoint(path).format for path in paths] == ["mlx", "mlx", "gguf", "gguf"]
    assert "m-Q8_0.gguf" not in hub.fetched
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert [locate(*one) for one in asked] == paths
    with pytest.raises(JaxqError, match="unset HF_HUB_OFFLINE"):
        locate("owner/name:Q8_0", "refs/pr/1")


def test_inspect_and_plan_take_a_revision(hub, capsys):
    with headers_of("owner/name:Q1_0", "refs/pr/1") as path:
        assert open_checkpoint(path).format == "gguf" and not hub.fetched
    hub.revisions["v2"] = hub.revisions["main"] | {"generation_config.json": b'{"top_k": 20, "top_p": 0.9}'}
    for flags in (["--json"], []):
        with pytest.raises(SystemExit):
            main(["inspect", "owner/name", "--revision", "v2", *flags])
    as_json, readable = capsys.readouterr().out.split("\n", 1)
    assert json.loads(as_json)["sampling"] == {"top_k": 20, "top_p": 0.9}
    assert "top_k 20, top_p 0.9" in readable


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("owner/other", "no such file, folder or hub repository"),
        ("owner/name@v9", "no revision 'v9'"),
        ("owner/name@refs/pr/1", "several models.*m-Q1_0.gguf, m-Q8_0.gguf"),
        ("owner/name@refs/pr/1:Q4_0", "no file 'Q4_0'.*m-Q1_0.gguf, m-Q8_0.gguf"),
        ("owner/name", "is gated: accept its terms"),
    ],
)
def test_what_the_hub_refuses_takes_one_line(hub, source, message):
    hub.is_gated = True
    with pytest.raises(JaxqError, match=rf"\A.*{message}.*\Z"):
        locate(source)


def test_a_rate_limit_is_waited_out_unless_the_cache_will_do(hub, monkeypatch):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    hub.rate_limited_requests = 2
    folder = locate("owner/name")
    assert len(waits) == 1 and waits[0] >= 7
    hub.rate_limited_requests = 100
    assert locate("owner/name") == folder and len(waits) == 1
    with pytest.raises(JaxqError, match=r"limiting requests \(429\)"):
        locate("owner/name@refs/pr/1")


def test_an_interrupted_update_leaves_the_last_version_usable_offline(hub, monkeypatch):
    old = locate("owner/name")
    hub.revisions["main"] = hub.revisions["main"] | {"generation_config.json": b"{}"}
    hub.broken_files = {"model.safetensors"}
    with pytest.raises(JaxqError, match="could not be fetched"):
        update(on_hub("owner/name"))
    with monkeypatch.context() as offline:
        offline.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert locate("owner/name") == old
    hub.broken_files = set()
    new = update(on_hub("owner/name"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert locate("owner/name") == new != old


def by_layer(name):
    return f"layers-{name.split('.')[2]}.safetensors" if ".layers." in name else "outside.safetensors"


@pytest.mark.filterwarnings("ignore:.*a multi-token head")
@pytest.mark.parametrize("head_is_published", [True, False])
@pytest.mark.parametrize("file_of", [by_layer, lambda name: "model.safetensors"])
def test_the_index_says_what_to_fetch(hub, monkeypatch, file_of, head_is_published):
    files = hub.revisions["main"]
    tensors = load(files.pop("model.safetensors"))
    places = {name: file_of(name) for name in tensors}
    for file in set(places.values()):
        files[file] = save({name: tensors[name] for name in tensors if places[name] == file})
    if head_is_published:
        files["model_mtp.safetensors"] = save({"mtp.fc.weight": np.ones(4, np.float32)})
    places["mtp.fc.weight"] = "model_mtp.safetensors"
    files["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    files["consolidated.safetensors"] = b"0"
    with headers_of("owner/name") as path:
        assert open_checkpoint(path).format == "mlx"
    folder = locate("owner/name")
    assert_same_values(folder, TINY / "mlx")
    assert "consolidated.safetensors" not in hub.fetched
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert locate("owner/name") == folder


def test_a_head_is_fetched_only_for_drafting_and_then_works_offline(hub, monkeypatch):
    head = (HEADS / "mtp-qwen3.5.gguf").read_bytes()
    model = {"m-Q8_0.gguf": (DECODERS / "qwen3.5.gguf").read_bytes()}
    hub.revisions["main"] = model | {"MTP/m-Q8_0.gguf": head, "MTP/m-BF16.gguf": head}
    assert open_source("owner/name", LoadOptions()).open_head is None
    assert fetched_weights(hub)[-1] == "m-Q8_0.gguf"
    for is_offline in (False, True):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", is_offline)
        tensors = open_source("owner/name", LoadOptions.parse(speculate="mtp")).open_head()
        assert tensors["mtp.fc.weight"].file.endswith("MTP/m-Q8_0.gguf")
    assert "MTP/m-BF16.gguf" not in hub.fetched


def fetched_weights(hub):
    return [name for name in hub.fetched if name.endswith((".safetensors", ".gguf", ".bin"))]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "unknown architecture 'mamba'"),
        ({"hidden_act": "relu"}, "hidden_act 'relu' is not supported"),
        ({"quantization": None, "quantization_config": {"quant_method": "hqq"}}, "'hqq' quantization"),
    ],
)
def test_a_config_is_refused_before_the_weights_are_fetched(hub, changes, message):
    files = hub.revisions["main"]
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | changes).encode()
    for source in ("owner/name", "owner/name:model.safetensors"):
        with pytest.raises(JaxqError, match=f"owner/name.*{message}"):
            jaxq.load(source)
    assert not fetched_weights(hub)


@pytest.mark.parametrize(
    ("architecture", "message"),
    [("mamba", "unknown architecture 'mamba'"), ("flux", "jaxq inspect owner/name")],
)
def test_a_gguf_is_refused_from_its_header_but_may_be_fetched_as_a_part(hub, tmp_path, architecture, message):
    write_gguf(tmp_path / "m.gguf", architecture=architecture)
    hub.revisions["main"] = {"m.gguf": (tmp_path / "m.gguf").read_bytes()}
    with pytest.raises(JaxqError, match=message):
        jaxq.load("owner/name")
    assert not fetched_weights(hub)
    assert locate_file("owner/name").read_bytes() == hub.revisions["main"]["m.gguf"]


@pytest.mark.parametrize("revision", ["refs/pr/130", "converted"])
def test_beside_a_pickle_the_revision_with_safetensors_is_named(hub, revision):
    whole = hub.revisions["main"]
    hub.revisions["main"] = {"config.json": whole["config.json"], "pytorch_model.bin": b"0"}
    with pytest.raises(JaxqError, match=r"only as a pickle.*convert it"):
        locate("owner/name")
    hub.revisions[revision] = whole
    with pytest.raises(JaxqError, match=f"use `owner/name@{revision}`"):
        locate("owner/name")
    assert not fetched_weights(hub)
    assert open_checkpoint(locate(f"owner/name@{revision}")).format == "mlx"


def test_the_headers_include_rope_divisors_that_lie_far_into_a_gguf(hub, tmp_path):
    divisors = np.linspace(1, 8, 32, dtype=np.float32)
    # The vision tower's 32 MiB come before them.
    tensors = {
        "v.filler.weight": (np.ones((2**13, 2**10), "f4"), "F32"),
        "rope_freqs.weight": (divisors, "F32"),
    }
    write_gguf(tmp_path / "m.gguf", tensors=tensors)
    hub.revisions["main"] = {"m.gguf": (tmp_path / "m.gguf").read_bytes()}
    with headers_of("owner/name") as path, pytest.warns(jaxq.JaxqWarning, match="vision"):
        assert open_checkpoint(path).config.rope_scaling.factors == tuple(divisors)
    assert not fetched_weights(hub)


def test_a_gguf_header_may_be_longer_than_was_guessed(hub, monkeypatch):
    monkeypatch.setattr("jaxq.formats.hub.headers._GGUF_HEADER_GUESSES", (100, 200))
    with headers_of("owner/name:Q1_0", "refs/pr/1") as path:
        assert open_checkpoint(path).config == open_checkpoint(TINY / "model-Q1_0.gguf").config


@pytest.mark.parametrize("with_config", [False, True])
def test_an_adapter_given_as_the_model_names_its_base_and_the_flag(hub, tmp_path, with_config):
    files = {
        "adapter_config.json": b'{"base_model_name_or_path": "owner/base"}',
        "adapter_model.safetensors": save({"base_model.model.lm_head.lora_A.weight": np.ones((2, 4), "f4")}),
    } | ({"config.json": hub.revisions["main"]["config.json"]} if with_config else {})
    hub.revisions["main"] = files
    (folder := tmp_path / "orders").mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    for source in (
        "owner/name",
        folder,
        folder / "adapter_model.safetensors",
        folder / "adapter_config.json",
    ):
        with pytest.raises(JaxqError, match=r"is an adapter.*'owner/base'.*--adapter"):
            jaxq.load(source)
    assert not fetched_weights(hub)


def test_a_gguf_adapter_given_as_the_model(hub, tmp_path):
    write_gguf(tmp_path / "m.gguf", keys={"general.type": "adapter"})
    hub.revisions["main"] = {"m.gguf": (tmp_path / "m.gguf").read_bytes()}
    for source in ("owner/name", tmp_path / "m.gguf"):
        with pytest.raises(JaxqError, match=r"is an adapter.*--adapter"):
            jaxq.load(source)


@pytest.mark.parametrize(
    "source", ["", "absent", "models/absent.gguf", "./a/b", "~nobody-here/a", "a" * 5000, "a\0"]
)
def test_missing_paths(source):
    with pytest.raises(JaxqError, match="no such file"):
        locate(source)


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as status:
        main(arguments)
    return status.value.code, *capsys.readouterr()


def test_a_branch_that_has_moved_is_reported_and_followed_only_by_pull(hub, capsys):
    old = locate("owner/name")
    hub.revisions["main"] = hub.revisions["main"] | {"generation_config.json": b"{}"}
    hub.fetched.clear()
    with pytest.warns(
        JaxqWarning, match=rf"main of owner/name has moved.*{old.name[:12]}.*jaxq pull owner/name"
    ):
        assert locate("owner/name") == old
    assert not hub.fetched
    status, out, _ = command(capsys, "pull", "owner/name")
    assert status == 0 and out.strip() == str(locate("owner/name")) != str(old)


def test_the_hub_is_not_asked_while_downloads_are_forbidden(hub):
    with downloads_forbidden(), pytest.raises(JaxqError, match="run `jaxq pull owner/name`"):
        locate("owner/name")
    folder, hub.rate_limited_requests = locate("owner/name"), 1
    with downloads_forbidden():
        assert locate("owner/name") == folder
    assert hub.rate_limited_requests == 1


def test_pull_list_and_rm(hub, capsys, tmp_path, monkeypatch):
    def listed():
        return {row["name"]: row["bytes"] for row in json.loads(command(capsys, "list", "--json")[1])}

    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "none"))
    assert "No model" in command(capsys, "list")[1]
    q1, q8 = "owner/name@refs/pr/1:m-Q1_0.gguf", "owner/name@refs/pr/1:m-Q8_0.gguf"
    assert command(capsys, "pull", "owner/name", q1, q8)[0] == 0
    size = (TINY / "model-Q1_0.gguf").stat().st_size
    folder_size = sum(path.stat().st_size for path in (TINY / "mlx").iterdir())
    assert listed() == {"owner/name": folder_size, q1: size, q8: 1}
    assert command(capsys, "rm", "Owner/Name:q1_0")[0] == 0
    assert listed() == {"owner/name": folder_size, q8: 1}
    assert size not in [path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()]
    assert "has not been downloaded" in command(capsys, "rm", q1)[2]
    assert "is a file or a folder" in command(capsys, "rm", str(tmp_path))[2]
    assert command(capsys, "rm", "owner/name@main")[0] == 0 and listed() == {q8: 1}
    assert command(capsys, "rm", "owner/name")[0] == 0 and listed() == {}
