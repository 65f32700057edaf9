"""Writes `expected.safetensors`: google/flan-t5-small's encoder, run by transformers in float32.

It needs torch and transformers (2.13.0 and 5.27.1 made the file), and a working folder outside the checkout.
Padding is not masked, as in FLUX.1.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, T5EncoderModel
from transformers.models.t5.modeling_t5 import T5Attention

NAME = "google/flan-t5-small"
PROMPTS = [
    "A café at dusk, with 3 red umbrellas.",
    " ".join(f"Boat {number} drifts past the lighthouse." for number in range(16)),
]

ids = AutoTokenizer.from_pretrained(NAME)(PROMPTS, padding="max_length", max_length=192, return_tensors="pt")
with torch.no_grad():
    states = T5EncoderModel.from_pretrained(NAME, dtype=torch.float32)(ids.input_ids).last_hidden_state
save_file(
    {
        "ids": ids.input_ids.int(),
        "states_every_16th": states[..., ::16].contiguous(),
        "buckets": T5Attention._relative_position_bucket(torch.arange(-511, 512)).int(),
    },
    Path(__file__).with_name("expected.safetensors"),
)
