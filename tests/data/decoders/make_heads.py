"""Gives each tiny Qwen3.5 a random multi-token head, with transformers' drafts and llama.cpp's GGUF.

Usage: make_heads.py LLAMA_CPP

Needs what `make_families.py` needs, and the models that it wrote. In `heads/`, for each model:

- `NAME.safetensors`: the head's tensors, as a published folder holds them;
- `mtp-NAME.gguf`: the converter's separate file for them;
- `NAME-expected.safetensors`: for the model's own `ids`, the head's `logits` after each token; and the
  `reply` to the first `PROMPT` of those ids, with the `drafts` that follow each of its tokens.

`qwen3.5.gguf` is the dense model with its head, as the converter writes by default.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
import conversion  # noqa: E402
import gguf  # noqa: E402

HERE = Path(__file__).parent
OUT = HERE / "heads"
PROMPT, REPLY, DEPTH = 50, 40, 3
# The first key is the published one, and the others are transformers'.
HEAD_CONFIG = {"mtp_num_hidden_layers": 1, "num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]}


def random_head(tensors):
    """Its block has the shapes of the model's second, which has full attention."""
    (width,), block = tensors["model.norm.weight"].shape, "model.layers.1."
    shapes = {name.replace(block, "layers.0."): t.shape for name, t in tensors.items() if block in name}
    shapes |= {f"{norm}.weight": (width,) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    shapes["fc.weight"] = (width, 2 * width)
    return {
        f"mtp.{name}": (torch.randn(shape) * (0.3 if len(shape) == 1 else 1.5 * shape[-1] ** -0.5)).bfloat16()
        for name, shape in sorted(shapes.items())
    }


def convert(folder, out, only_the_head):
    """llama.cpp's converter, with no vocabulary."""
    config = json.loads((folder / "config.json").read_text())
    converter = conversion.get_model_class(config["architectures"][0])
    converter.set_vocab, converter.mtp_only = converter._set_vocab_none, only_the_head
    converter(folder, gguf.LlamaFileType.MOSTLY_BF16, out, eager=True).write()


def head_states(head, states, following):
    """`states` are at positions from 0, and `following` has the id after each."""
    positions = torch.arange(1, len(following) + 1)[None]
    return head.forward_layer(0, states[None], positions, None, input_ids=following[None])[0]


def drafts_after(model, head, ids):
    """The head's guesses at the tokens after `ids`. For each further one it is fed its own state."""
    states, following = model.model(ids[None, :-1]).last_hidden_state[0], ids[1:]
    for _ in range(DEPTH):
        last = head_states(head, states, following)[-1:]
        states, following = torch.cat([states, last]), torch.cat([following, model.lm_head(last).argmax(-1)])
    return following[-DEPTH:]


def expected(folder, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    head, states = MtpModel.from_pretrained(model), model.model(ids[None, :-1]).last_hidden_state[0]
    options = {"do_sample": False, "max_new_tokens": REPLY, "eos_token_id": None}
    text = model.generate(ids[None, :PROMPT], **options)[0]
    assert torch.equal(text, model.generate(ids[None, :PROMPT], use_mtp=True, **options)[0])
    drafts = [drafts_after(model, head, text[:stop]) for stop in range(PROMPT + 1, len(text) + 1)]
    return {
        "logits": model.lm_head(head_states(head, states, ids[1:])),
        "reply": text[PROMPT:].int(),
        "drafts": torch.stack(drafts).int(),
    }


torch.set_num_threads(1)
torch.set_grad_enabled(False)
OUT.mkdir(exist_ok=True)
for name in ("qwen3.5", "qwen3.5-moe"):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(HERE / name, Path(scratch, name)))
        tensors, config = (
            load_file(folder / "model.safetensors"),
            json.loads((folder / "config.json").read_text()),
        )
        head = random_head({key.replace("language_model.", ""): tensor for key, tensor in tensors.items()})
        save_file(head, OUT / f"{name}.safetensors", {"format": "pt"})
        save_file(tensors | head, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config | HEAD_CONFIG))
        ids = load_file(HERE / f"{name}.safetensors")["ids"].long()
        save_file(expected(folder, ids), OUT / f"{name}-expected.safetensors")
        convert(folder, OUT / f"mtp-{name}.gguf", only_the_head=True)
        if name == "qwen3.5":
            convert(folder, OUT / f"{name}.gguf", only_the_head=False)
