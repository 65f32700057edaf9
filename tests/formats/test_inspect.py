import json
import shutil

import pytest

from jaxq.cli.inspect import inspect
from jaxq.errors import JaxqError
from tests.formats.samples import TINY, copy_tiny, flip, write_gguf


@pytest.fixture
def report(capsys):
    def run(path):
        inspect(str(path), as_json=True)
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("name", "format", "size"),
    [
        ("model-Q1_0.gguf", "gguf", 333440),
        ("mlx", "mlx", 357264),
        ("mlx/config.json", "mlx", 357264),
        ("holo", "holo", 324834),
        ("holo/manifest.json", "holo", 324834),
    ],
)
def test_checkpoints(report, name, format, size):
    figures = report(TINY / name)
    assert [figures[key] for key in ("format", "tensors", "parameters", "bytes")] == [
        format,
        25,
        2228480,
        size,
    ]
    assert figures["rope_scaling"] == "yarn"


def test_a_ggufs_own_types_are_counted(report, tmp_path):
    assert report(write_gguf(tmp_path / "m.gguf", ["Q8_0", "Q4_0"]))["gguf_types"] == {"Q8_0": 4, "Q4_0": 4}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bonsai-8b-holo", {"format": "holo", "tensors": 399, "parameters": 8188548096, "bytes": 1096233435}),
        ("canter-tensors", {"tensors": 652 + 217 + 2, "parameters": 2061680772 + 283161600 + 1548}),
        ("canter-autoencoder-tensors", {"format": "tensor-list", "tensors": 201}),
        (
            "qwen-image-mlx-quantization",
            {"format": "mlx", "components": {"transformer": 846, "text_encoder": 196}},
        ),
        ("flux1-dev-fp8-quant-params", {"format": "brevitas", "entries": 808, "tensors": 57 * 4}),
    ],
)
def test_published_manifests(report, shared, tmp_path, name, expected):
    figures = report(shutil.copyfile(shared / f"manifests/{name}.json", tmp_path / "manifest.json"))
    assert figures.keys() >= {"format", "tensors", "parameters", "bytes"}
    assert {key: figures[key] for key in expected} == expected


def test_safetensors_of_no_known_model(report):
    assert report(TINY / "expected.safetensors")["tensors"] == 2


def test_every_block_is_hashed(report, tmp_path):
    folder = copy_tiny("holo", tmp_path)
    flip(max((folder / "b").iterdir()), 4)
    with pytest.raises(JaxqError, match="wrong hash"):
        report(folder)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"a": 1}, "not a manifest"),
        ([{"name": "a", "dtype": "float32", "shape": [2], "nbytes": 4}], "nbytes is 4"),
        ([{"name": "a", "dtype": "float32", "shape": [2]}] * 2, "twice"),
        ({"bits": 8, "group_size": 32, "layers": [{"name": "a", "shape": [2, 33]}]}, "do not divide"),
        (
            {"bits": 8, "group_size": 32, "layers": [{"name": "a", "shape": [2, 32], "file": "../a"}]},
            "leaves",
        ),
    ],
)
def test_manifests_that_are_refused(report, tmp_path, manifest, message):
    (tmp_path / "m.json").write_text(json.dumps(manifest))
    with pytest.raises(JaxqError, match=message):
        report(tmp_path / "m.json")


def test_text_from_the_file_cannot_drive_the_terminal(tmp_path, capsys):
    inspect(str(write_gguf(tmp_path / "m.gguf", keys={"general.name": "a\x1b[2J\nb"})))
    assert r"'a\x1b[2J\nb'" in capsys.readouterr().out
