"""Seeded damage to each parser's input. It may go unnoticed where a format has no hash, but never crashes."""

import json
import random

import pytest

from jaxq.errors import JaxqError
from jaxq.formats import opening, write_checkpoint
from jaxq.formats.gguf.header import read_header
from jaxq.formats.summary import manifest_summary
from tests.formats.samples import TINY, assert_refused, copy_tiny, with_odd_value

ROUNDS = 80


def must_not_crash(path):
    """Stops short of comparing with the model, which takes most of the time and parses nothing."""
    try:
        for tensor in opening._open_local(path).tensors.values():
            tensor.read()
    except JaxqError as error:
        assert "\n" not in str(error)
        assert str(path) in str(error)
        return False
    return True


@pytest.fixture(params=["model-Q1_0.gguf", "mlx/model.safetensors", "holo/tokenizer.gguf", "single.holo"])
def binary(request, tmp_path):
    """A checkpoint, one of its files, and the length of that file's header."""
    top = request.param.partition("/")[0]
    file = tmp_path / request.param
    if top == "single.holo":
        write_checkpoint(opening.open_checkpoint(TINY / "holo"), file, "holo")
        return file, file, 5000
    copy_tiny(top, tmp_path)
    size = (
        read_header(file).data_start
        if file.suffix == ".gguf"
        else int.from_bytes(file.read_bytes()[:8], "little")
    )
    return tmp_path / top, file, size


def test_every_cut_is_refused(binary):
    checkpoint, file, header = binary
    data, rng = file.read_bytes(), random.Random(0)
    # A header alone ends in padding.
    end = len(data) - 32 * (file.name == "tokenizer.gguf")
    for length in [0, 3, 7, 9, end - 1, *rng.sample(range(header - 32), 20), *rng.sample(range(end), 20)]:
        file.write_bytes(data[:length])
        assert_refused(checkpoint, file)


def test_changed_header_bytes(binary):
    checkpoint, file, header = binary
    data, rng, opened = file.read_bytes(), random.Random(0), 0
    for _ in range(ROUNDS):
        damaged = bytearray(data)
        # The two ends hold the sizes and the table. Between them a GGUF header is mostly tokens.
        position = rng.choice([rng.randrange(1100), header - 1 - rng.randrange(1500), rng.randrange(header)])
        damaged[position] ^= rng.choice([1 << rng.randrange(8), 255])
        file.write_bytes(damaged)
        opened += must_not_crash(checkpoint)
    assert opened < ROUNDS / 2


@pytest.mark.parametrize(
    "name", ["mlx/config.json", "mlx/tokenizer_config.json", "mlx/model.safetensors", "holo/manifest.json"]
)
def test_odd_json_values(tmp_path, name):
    checkpoint, file, rng = copy_tiny(name.partition("/")[0], tmp_path), tmp_path / name, random.Random(0)
    data = file.read_bytes()
    start, end = (8, 8 + int.from_bytes(data[:8], "little")) if file.suffix != ".json" else (0, len(data))
    for _ in range(ROUNDS):
        text = with_odd_value(json.loads(data[start:end]), rng)
        file.write_bytes(len(text).to_bytes(8, "little")[:start] + text + data[end:])
        must_not_crash(checkpoint)


@pytest.mark.parametrize(
    "manifest",
    [
        {
            "bits": 8,
            "group_size": 32,
            "layers": [{"name": "a", "component": "b", "shape": [2, 32], "file": "c"}],
        },
        {
            "part": {
                "tensor_count": 1,
                "tensors": [{"name": "a", "dtype": "float32", "shape": [2], "numel": 2}],
            }
        },
        json.loads((TINY / "holo/manifest.json").read_text()),
    ],
)
def test_odd_values_in_a_manifest_alone(tmp_path, manifest):
    rng, refused = random.Random(0), 0
    for _ in range(ROUNDS):
        (tmp_path / "m.json").write_bytes(with_odd_value(manifest, rng))
        try:
            manifest_summary(tmp_path / "m.json")
        except JaxqError:
            refused += 1
    assert refused > ROUNDS / 2
