"""Small checkpoints for the format tests, made without jaxq's writers."""

import json
import shutil
from pathlib import Path

import gguf
import jax
import numpy as np
import pytest

from jaxq.errors import JaxqError
from jaxq.formats import open_checkpoint
from jaxq.kernels.packed import PackedWeight

Type = gguf.GGMLQuantizationType
TINY = Path(__file__).parents[1] / "data" / "one-bit-tiny"
BLOCK_TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
LAYERS = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]

# Where each type's float16 scales lie in a block.
_SCALE_BYTES = {"Q2_K": slice(-4, None), "Q3_K": slice(-2, None), "Q6_K": slice(-2, None)} | dict.fromkeys(
    ["Q4_1", "Q5_1", "Q4_K", "Q5_K"], slice(0, 4)
)


def random_blocks(kind, rows, columns, seed=0):
    """Bytes of any value, apart from the scales, which are finite."""
    rng = np.random.default_rng(seed)
    weights, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = rng.integers(0, 256, (rows, columns // weights, size), np.uint8)
    scales = blocks[..., _SCALE_BYTES.get(kind, slice(0, 2))].view(np.float16)
    scales[...] = rng.normal(0, 0.003, scales.shape)
    return blocks.reshape(rows, -1)


def write_gguf(path, kinds=("Q8_0",), architecture="llama", keys=(), tensors=(), layers=1, split=0):
    """A model 256 wide with the tiny tokenizer. Its matrices take `kinds` in turn. A None removes an item."""
    tokenizer = json.loads((TINY / "mlx/tokenizer.json").read_text(encoding="utf-8"))
    words = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)[:506]
    sizes = {
        "block_count": layers,
        "context_length": 1024,
        "embedding_length": 256,
        "feed_forward_length": 256,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 5e5,
    }
    metadata = {
        "general.name": "sample",
        "general.license": "apache-2.0",
        **{f"{architecture}.{key}": value for key, value in sizes.items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": [*words, "<s>", "<|im_end|>", "<think>", "<turn>", "[PAD510]"],
        "tokenizer.ggml.token_type": [1] * 506 + [3, 3, 4, 3, 5],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokenizer["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": 506,
        "tokenizer.ggml.eos_token_id": 507,
        "tokenizer.ggml.eot_token_id": 509,
        "tokenizer.chat_template": "{{ messages[0].content }}\n",
    } | dict(keys)
    rows = {"token_embd": 511} | {
        f"blk.{i}.{name}": 128 if name in ("attn_k", "attn_v") else 256
        for i in range(layers)
        for name in LAYERS
    }
    rng, contents = np.random.default_rng(0), {}
    for i, (name, count) in enumerate(rows.items()):
        if (kind := kinds[i % len(kinds)]) in ("F32", "F16", "BF16"):
            data = gguf.quantize(rng.normal(0, 0.1, (count, 256)).astype(np.float32), Type[kind])
        else:
            data = random_blocks(kind, count, 256, seed=i)
        contents[f"{name}.weight"] = data, kind
    for name in ["output_norm", *(f"blk.{i}.{part}_norm" for i in range(layers) for part in ("attn", "ffn"))]:
        contents[f"{name}.weight"] = rng.normal(1, 0.1, 256).astype(np.float32), "F32"
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    for key, value in metadata.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, content in (contents | dict(tensors)).items():
        if content is not None:
            writer.add_tensor(name, content[0], raw_dtype=Type[content[1]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gguf_tensors(path):
    return {
        t.name: (t.tensor_type.name, list(t.shape), t.data.tobytes()) for t in gguf.GGUFReader(path).tensors
    }


def dense(tensor):
    """A tensor's values, from the definition of the neutral layout and with no compilation."""
    if not isinstance(tensor, PackedWeight):
        return np.asarray(tensor, np.float32)
    (rows, columns), code = tensor.shape, tensor.code
    stream = np.unpackbits(np.ascontiguousarray(tensor.codes).view(np.uint8), axis=1, bitorder="little")
    codes = stream[:, : columns * code.bits].reshape(rows, columns, -1) @ 2.0 ** np.arange(
        code.bits, dtype="f4"
    )

    def spread(values, default):
        return (
            default if values is None else np.repeat(values.astype("f4"), columns // values.shape[1], axis=1)
        )

    scales = spread(tensor.scales, 1) * spread(tensor.super_scales, 1)
    return (codes * code.step - code.offset) * scales + spread(tensor.biases, 0) * spread(
        tensor.super_biases, 1
    )


def read_all(path):
    """Every tensor, each of which must be as its description says."""
    values = {}
    for name, tensor in open_checkpoint(path).tensors.items():
        values[name] = tensor.read()
        assert (
            jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), values[name])
            == tensor.spec
        )
    return values


def assert_same_values(first, second):
    first, second = read_all(first), read_all(second)
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(dense(first[name]), dense(second[name]), err_msg=name)


def assert_refused(path, *words):
    with pytest.raises(JaxqError) as caught:
        read_all(path)
    message = str(caught.value)
    assert "\n" not in message
    for word in words:
        assert str(word) in message


def copy_tiny(name, folder):
    copy = shutil.copytree if (TINY / name).is_dir() else shutil.copyfile
    target = Path(copy(TINY / name, folder / name))
    for path in (target, *target.rglob("*")):
        path.chmod(0o755)
    return target


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes))


def flip(path, position, mask=1):
    data = bytearray(path.read_bytes())
    data[position] ^= mask
    path.write_bytes(data)
