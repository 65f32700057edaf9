"""The GGUF files that the benchmarks run. They are written by `gguf` and llama.cpp, not by jaxq, and kept."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

from benchmarks.peers import llama_cpp_peer
from jaxq.runtime.random_weights import named_config

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_SMOLLM2 = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_FOLDER = Path(tempfile.gettempdir()) / "jaxq-benchmarks"


def random_bonsai() -> Path:
    """Q1_0 in Bonsai-8B's shapes, with random signs and no tokenizer: 1.15 GB."""
    return _kept("bonsai.gguf", partial(_write_bonsai, _signs))


def random_ternary() -> tuple[Path, Path]:
    """Those shapes with random ternary weights: as TQ2_0, and as IQ2_BN, since ik_llama.cpp has no TQ2_0."""
    writers = {"ternary.gguf": _tq2_0, "ternary-ik.gguf": _iq2_bn}
    first, second = (_kept(name, partial(_write_bonsai, blocks)) for name, blocks in writers.items())
    return first, second


def random_blocks(kind: str, layers: int) -> Path:
    """A few of Bonsai-8B's layers and a small vocabulary, all in random blocks of one GGUF type."""
    blocks = partial(_any_blocks, gguf.GGMLQuantizationType[kind])
    return _kept(
        f"{kind}-{layers}.gguf", partial(_write_bonsai, blocks, num_hidden_layers=layers, vocab_size=2048)
    )


def smollm2(kind: str, source: str = SMOLLM2) -> Path:
    """`kind` is F16, Q8_0, Q4_0, or any other type that llama.cpp's quantizer writes."""
    name = f"{source.partition('/')[2]}-{kind}.gguf"
    if kind in ("F16", "Q8_0", "Q4_0"):
        return _kept(name, lambda out: _write_smollm2(out, kind, source))
    return _kept(name, lambda out: llama_cpp_peer.quantize(smollm2("F16", source), out, kind))


def _kept(name: str, write: Callable[[Path], None]) -> Path:
    if not (path := _FOLDER / name).exists():
        _FOLDER.mkdir(exist_ok=True)
        write(unfinished := path.with_suffix(".partial"))
        unfinished.rename(path)
    return path


def _start(out: Path, architecture: str, config: dict) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(out, architecture)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    return writer


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _signs(rng: np.random.Generator, rows: int, columns: int) -> tuple[np.ndarray, int]:
    """A matrix's blocks, and the number of their type."""
    blocks = rng.integers(0, 256, (rows, columns // 128, 18), np.uint8)
    blocks[..., :2] = _scales(rng, blocks, columns, np.float16)
    return blocks, gguf.GGMLQuantizationType.Q1_0


def _tq2_0(rng: np.random.Generator, rows: int, columns: int) -> tuple[np.ndarray, int]:
    blocks = _trits(rng, (rows, columns // 256, 66))
    blocks[..., 64:] = _scales(rng, blocks, columns, np.float16)
    return blocks, gguf.GGMLQuantizationType.TQ2_0


def _iq2_bn(rng: np.random.Generator, rows: int, columns: int) -> tuple[np.ndarray, int]:
    """Each row has one float32 scale before its codes."""
    blocks = _trits(rng, (rows, 1, 4 + columns // 4))
    blocks[..., :4] = _scales(rng, blocks, columns, np.float32)
    return blocks, 135


def _any_blocks(
    kind: gguf.GGMLQuantizationType, rng: np.random.Generator, rows: int, columns: int
) -> tuple[np.ndarray, int]:
    """Random bytes, drawn from those blocks that `gguf` finds to have weights of a usual size."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    candidates = rng.integers(0, 256, (2**14, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.abs(gguf.dequantize(candidates, kind)).max(axis=1)
    usable = candidates[(sizes > 0.01) & (sizes < 0.2)]
    return usable.take(rng.integers(len(usable), size=(rows, columns // block_size)), axis=0), kind


def _trits(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Bytes of four 2-bit codes, of which none is 3."""
    codes = rng.integers(0, 256, shape, np.uint8)
    return codes & ~(codes >> 1 & 0x55)


def _scales(rng: np.random.Generator, blocks: np.ndarray, columns: int, dtype: type) -> np.ndarray:
    return (columns**-0.5 * rng.uniform(0.5, 1.5, (*blocks.shape[:2], 1))).astype(dtype).view(np.uint8)


def _write_bonsai(make_blocks: Callable[..., tuple[np.ndarray, int]], out: Path, **changes: int) -> None:
    config, rng = named_config("bonsai-8b")["config"] | changes, np.random.default_rng(0)
    width, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    writer = _start(out, "qwen3", config)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_tokenizer_model("none")
    table, keys = (config["vocab_size"], width), (config["num_key_value_heads"] * head, width)
    block = {"attn_norm": (width,), "ffn_norm": (width,), "attn_q_norm": (head,), "attn_k_norm": (head,)}
    block |= {"attn_q": (width, width), "attn_k": keys, "attn_v": keys, "attn_output": (width, width)}
    block |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    shapes = {"token_embd": table, "output": table, "output_norm": (width,)}
    shapes |= {f"blk.{i}.{name}": s for i in range(config["num_hidden_layers"]) for name, s in block.items()}
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
            continue
        blocks, kind = make_blocks(rng, *shape)
        # As signed bytes, the writer takes the shape as it is given.
        writer.add_tensor(f"{name}.weight", blocks.view(np.int8), raw_shape=shape, raw_dtype=kind)
    _finish(writer)


def _write_smollm2(out: Path, kind: str, source: str) -> None:
    folder = Path(snapshot_download(source, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    config, tokenizer = (
        json.loads((folder / f"{name}.json").read_bytes()) for name in ("config", "tokenizer")
    )
    writer = _start(out, "llama", config)
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    vocabulary = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(vocabulary)
    writer.add_token_types([3 if token in special else 1 for token in vocabulary])
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensor = tensor.astype(np.float32)
        if heads := rotated.get(name.split(".")[-2]):
            # GGUF's llama architecture rotates adjacent pairs, not halves.
            tensor = tensor.reshape(heads, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        own_kind = "F32" if tensor.ndim == 1 else "Q8_0" if "embed" in name and kind == "Q4_0" else kind
        stored = gguf.GGMLQuantizationType[own_kind]
        writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(tensor, stored), raw_dtype=stored)
    _finish(writer)
