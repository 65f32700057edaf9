"""Stores what transformers, with compressed-tensors, and sentence-transformers compute from jaxq's exports.

Usage: make.py EXPORTS, after `python -m tests.formats.export_cases EXPORTS`.

Needs torch, torchvision and those three. Run it from another directory: transformers looks for a package
named `kernels`. A model that sees is also given pictures, through the processor that its export describes.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import sentence_transformers
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file, save_file

HERE = Path(__file__).parent
IDS = np.random.default_rng(0).integers(3, 60, size=24)
INPUTS = json.loads((HERE.parent / "embeddings/retrieval/inputs.json").read_bytes())
ROWS = [11, 23]


def opened(folder):
    sees = (folder / "preprocessor_config.json").exists()
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    if hasattr(model, "ct_decompress_hook"):
        model.ct_decompress_hook.remove()
        model.hf_quantizer.compressor.decompress_model(model)
    # NVFP4 and MXFP4 are unpacked to bfloat16, which holds these values exactly.
    return model.to(torch.float32) if not hasattr(model, "hf_quantizer") else torch.nn.Module.float(model)


def check_pictures(model, folder, originals, name):
    """Compares with the original's folder, whose weights are those of the GGUF files that were exported."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    first, second, third = (
        {"type": "text", "text": text} for text in json.loads((originals / "chat.json").read_bytes())
    )
    chat = [{"role": "user", "content": [first, {"type": "image"}, second, {"type": "image"}, third]}]
    prompt = processor.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    pictures = [Image.open(originals / f"0-{index}.png") for index in range(2)]

    def logits(model):
        inputs = processor(text=[prompt], images=[pictures], return_tensors="pt")
        inputs.pop("num_soft_tokens_per_image", None)
        np.testing.assert_array_equal(
            inputs["input_ids"][0], load_file(originals / f"{name}.safetensors")["0.ids"]
        )
        return model(**inputs, use_cache=False).logits[0].numpy()

    got = logits(model)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(originals / name)
    original = transformers.AutoModelForImageTextToText.from_pretrained(
        originals / name, dtype=torch.float32, attn_implementation="eager"
    )
    expected = logits(original)[:, : got.shape[1]]  # llama.cpp's converter drops Gemma's spare rows.
    error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
    print(f"{name} with pictures: relative error {error:.1e}")
    assert error < 1e-4


def outputs(case, folder, originals):
    if "reranker" in case:
        model = sentence_transformers.CrossEncoder(str(folder), model_kwargs={"dtype": torch.float32})
        return model.predict([(INPUTS["query"], document) for document in INPUTS["documents"]])
    if case.startswith("embeddings"):
        model = sentence_transformers.SentenceTransformer(str(folder), model_kwargs={"dtype": torch.float32})
        return model.encode(INPUTS["texts"][:2])
    model = opened(folder)
    if case.startswith("vision") and case.endswith("@bf16"):
        check_pictures(
            model, folder, originals, case.removeprefix("vision/").removesuffix("@bf16").removesuffix("-gguf")
        )
    return (
        model(input_ids=torch.tensor(IDS[None] % model.config.get_text_config().vocab_size), use_cache=False)
        .logits[0, ROWS]
        .numpy()
    )


def main():
    cases = json.loads((HERE / "layouts.json").read_bytes())
    with tempfile.TemporaryDirectory() as originals, torch.no_grad():
        with tarfile.open(HERE.parent / "vision/models.tar.xz") as archive:
            archive.extractall(originals, filter="data")
        arrays = {
            case: outputs(case, Path(sys.argv[1], f"{case}.hf".replace("/", "--")), Path(originals))
            for case in cases
        }
    save_file(
        {case: np.ascontiguousarray(array, np.float32) for case, array in arrays.items()},
        HERE / "expected.safetensors",
    )


if __name__ == "__main__":
    main()
