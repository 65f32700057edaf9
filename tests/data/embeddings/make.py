"""Writes the tiny random embedding models in this folder, and the float32 vectors that tests expect.

sentence-transformers computes the tiny models' vectors, and transformers those of all-MiniLM-L6-v2.
Run it from another directory: transformers looks for a package named `kernels`.
"""

import json
import string
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tokenizers import Tokenizer, processors

HERE = Path(__file__).parent
TEXTS = {
    "tiny": [
        "The Café is open.",
        "No",
        "A cat sat on the mat, and it had no hat at all.",
        "Is <pad> a WORD?",
    ],
    "minilm": [
        "A man is playing a guitar.",
        "Hi",
        "",
        "Naïve café owners in 東京 charge $4.50 for İstanbul's tea 🙂 [SEP]",
        "def level(day):\n    return 3 * day + 1\n",
        "The river rose in March 1912, and by the ninth day the lower town stood in water. " * 13,
    ],
}
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def word_pieces():
    letters = [*string.ascii_lowercase, *".,:?<>"]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", *letters, *(f"##{c}" for c in letters)]
    return transformers.BertTokenizer({piece: id for id, piece in enumerate(pieces)}, model_max_length=48)


def unigram():
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "▁", "▁the", *string.ascii_letters, *".,?"]
    return transformers.XLMRobertaTokenizer([(piece, -1.0) for piece in pieces])


def byte_pairs():
    """As Qwen3's embedding models have it: the end of text follows every text."""
    tokenizer = Tokenizer.from_file(str(HERE.parent / "one-bit-tiny" / "mlx" / "tokenizer.json"))
    end = "<|endoftext|>"
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, 506)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=end, eos_token=end)


def tiny(name, model_class, tokenizer, steps, settings=None, edit=None, **config):
    model = model_class(model_class.config_class(vocab_size=len(tokenizer), **SIZES, **config))
    for parameter_name, parameter in model.named_parameters():
        is_gain = "norm.weight" in parameter_name.lower()
        parameter.data = is_gain + torch.randn_like(parameter) * 0.2
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        whole = SentenceTransformer(modules=[Transformer(folder), *steps], device="cpu", **settings or {})
        whole.save(str(HERE / name), create_model_card=False)
    path = HERE / name / "sentence_bert_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | (edit or {}), indent=2))
    return SentenceTransformer(str(HERE / name), device="cpu").encode(TEXTS["tiny"], convert_to_tensor=True)


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = (
        kind.from_pretrained(name) for kind in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    means = [
        model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1) for text in TEXTS["minilm"]
    ]
    return torch.nn.functional.normalize(torch.cat(means))


torch.manual_seed(0)
with torch.no_grad():
    every_step = [
        Pooling(32, Pooling.POOLING_MODES),
        Dense(192, 24),
        Dense(24, 20, bias=False, activation_function=None),
        Normalize(),
    ]
    prompted = {"prompts": {"query": "query: "}, "default_prompt_name": "query", "truncate_dim": 16}
    expected = {
        "bert": tiny(
            "bert", transformers.BertModel, word_pieces(), every_step, prompted, max_position_embeddings=64
        ),
        "xlm-roberta": tiny(
            "xlm-roberta",
            transformers.XLMRobertaModel,
            unigram(),
            [Pooling(32, "mean")],
            edit={"do_lower_case": True, "max_seq_length": 64},
            max_position_embeddings=66,
            type_vocab_size=1,
        ),
        "qwen3": tiny(
            "qwen3",
            transformers.Qwen3Model,
            byte_pairs(),
            [Pooling(32, "lasttoken"), Normalize()],
            num_key_value_heads=2,
            head_dim=32,
            max_position_embeddings=1024,
        ),
        "minilm": minilm(),
    }
save_file({name: vectors.contiguous() for name, vectors in expected.items()}, HERE / "expected.safetensors")
(HERE / "texts.json").write_text(json.dumps(TEXTS, indent=1) + "\n")
