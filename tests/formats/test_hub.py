import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest

from jaxq import progress
from jaxq.errors import JaxqError
from jaxq.formats import locate, open_checkpoint
from jaxq.formats.hub import needed_files
from tests.formats.samples import TINY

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
        (["config.json", "pytorch_model.bin"], "", "pickle"),
        (["pytorch_model.bin"], "pytorch_model.bin", "pickle"),
    ],
)
def test_repositories_that_are_refused(names, part, message):
    with pytest.raises(JaxqError, match=message):
        needed_files(names, part, "owner/name")


def test_a_download_is_shown_and_then_works_offline(tmp_path, monkeypatch, capsys):
    cache, fetched = tmp_path / "models--owner--name", []

    def download(repository, name, tqdm_class):
        fetched.append(name)
        with tqdm_class(total=1, desc=name) as bar:
            bar.update(1)
        for folder in ("snapshots/abc", "refs"):
            (cache / folder).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(TINY / "mlx" / name, cache / "snapshots/abc" / name)
        (cache / "refs/main").write_text("abc")

    def offline(*args, **options):
        raise ConnectionError("no route")

    files = [SimpleNamespace(rfilename=path.name, size=1) for path in (TINY / "mlx").iterdir()]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(
        huggingface_hub.HfApi, "model_info", lambda *a, **k: SimpleNamespace(sha="abc", siblings=files)
    )
    with progress.showing_progress():
        assert locate("owner/name") == locate("owner/name") == cache / "snapshots/abc"
    assert len(fetched) == 4
    assert capsys.readouterr().err.count("Downloading owner/name") == 1
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", offline)
    assert open_checkpoint(locate("owner/name")).about == {"name": "name"}
    with pytest.raises(JaxqError, match=r"owner/other.*no route"):
        locate("owner/other")


@pytest.mark.parametrize(
    "source", ["", "absent", "models/absent.gguf", "./a/b", "~nobody-here/a", "a" * 5000, "a\0"]
)
def test_missing_paths(source):
    with pytest.raises(JaxqError, match="no such file"):
        locate(source)
