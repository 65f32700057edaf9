"""The GGUF files that the benchmarks run. They are written by `gguf` and llama.cpp, not by jaxq, and kept."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

from benchmarks import llama_cpp_peer
from jaxq.runtime.random_weights import named_config

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FOLDER = Path(tempfile.gettempdir()) / "jaxq-benchmarks"


def random_bonsai() -> Path:
    """Q1_0 in Bonsai-8B's shapes, with random signs and no tokenizer: 1.15 GB."""
    return _kept("bonsai.gguf", _write_bonsai)


def smollm2(kind: str) -> Path:
    """`kind` is F16, Q8_0, Q4_0 or Q4_K_M."""
    if kind == "Q4_K_M":
        return _kept(f"smollm2-{kind}.gguf", lambda out: llama_cpp_peer.quantize(smollm2("F16"), out, kind))
    return _kept(f"smollm2-{kind}.gguf", lambda out: _write_smollm2(out, kind))


def _kept(name: str, write: Callable[[Path], None]) -> Path:
    if not (path := _FOLDER / name).exists():
        _FOLDER.mkdir(exist_ok=True)
        write(partial := path.with_suffix(".partial"))
        partial.rename(path)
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


def _write_bonsai(out: Path) -> None:
    config, rng = named_config("bonsai-8b")["config"], np.random.default_rng(0)
    width, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    writer = _start(out, "qwen3", config)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_file_type(40)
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
        rows, columns = shape
        blocks = rng.integers(0, 256, (rows, columns // 128, 18), np.uint8)
        scales = columns**-0.5 * rng.uniform(0.5, 1.5, (rows, columns // 128, 1))
        blocks[..., :2] = scales.astype(np.float16).view(np.uint8)
        writer.add_tensor(
            f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=gguf.GGMLQuantizationType.Q1_0
        )
    _finish(writer)


def _write_smollm2(out: Path, kind: str) -> None:
    folder = Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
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
