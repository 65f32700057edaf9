"""Stores llama.cpp's logits with and without each exported LoRA.

Usage: python -m tests.data.exports.make_adapters, with llama-cpp-python installed beside jaxq.
"""

import ctypes
import tempfile
from pathlib import Path

import llama_cpp
import numpy as np
from safetensors.numpy import save_file

from tests.formats import export_cases as cases

ROWS = [11, 23]
_F32 = 0


def logits(base, adapter):
    """In float32 throughout. The models have no tokenizer, which the library's own class asks for."""
    model = llama_cpp.llama_model_load_from_file(bytes(base), llama_cpp.llama_model_default_params())
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.type_k, settings.type_v = 256, _F32, _F32
    settings.n_threads = settings.n_threads_batch = 1
    settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context = llama_cpp.llama_init_from_model(model, settings)
    if adapter:
        lora = llama_cpp.llama_adapter_lora_init(model, bytes(adapter))
        assert lora, adapter
        llama_cpp.llama_set_adapters_lora(context, (type(lora) * 1)(lora), 1, (ctypes.c_float * 1)(1))
    batch = llama_cpp.llama_batch_init(len(cases.IDS), 0, 1)
    batch.n_tokens = len(cases.IDS)
    for index, token in enumerate(cases.IDS):
        batch.token[index], batch.pos[index], batch.logits[index] = token, index, True
        batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
    assert llama_cpp.llama_decode(context, batch) == 0
    width = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    return np.array([llama_cpp.llama_get_logits_ith(context, row)[:width] for row in ROWS], np.float32)


def main():
    llama_cpp.llama_backend_init()
    arrays = {}
    with tempfile.TemporaryDirectory() as folder:
        for family in cases.ADAPTED:
            base, (_, adapter) = (
                cases.export_base(family, Path(folder)),
                cases.export_adapter(family, Path(folder)),
            )
            arrays[family], arrays[f"{family}.base"] = logits(base, adapter), logits(base, None)
            arrays[f"{family}.digest"] = np.frombuffer(cases.digest(adapter), np.uint8)
    save_file(arrays, Path(__file__).with_name("adapters.safetensors"))


if __name__ == "__main__":
    main()
