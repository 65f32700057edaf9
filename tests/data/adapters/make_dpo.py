"""Writes `dpo.json`: TRL's loss at each step of DPO, going on from the adapter `trained`.

Usage: make_dpo.py BASE

BASE is a folder that `tests.training.tiny.write_model` wrote. Needs torch, transformers, peft and trl. Run it
from another directory: transformers looks for a package `kernels`.
"""

import json
import sys
import tempfile
from pathlib import Path

import datasets
import peft
import pyarrow
import torch
import transformers
import trl

HERE = Path(__file__).parent
TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}.{% endfor %}{{ '[a]' * add_generation_prompt }}"
)
TEXTS = [
    ("the river", "rose in March", "fell"),
    ("which day", "ninth", "the lower town"),
    ("we lost", "mill", "books"),
]
ROWS = [
    {
        "prompt": [{"role": "user", "content": prompt}],
        "chosen": [{"role": "assistant", "content": chosen}],
        "rejected": [{"role": "assistant", "content": rejected}],
    }
    for prompt, chosen, rejected in TEXTS
]
STEPS, RATE, BETA = 3, 2e-3, 0.2


def share_of_rate(done):
    """jaxq's schedule. It ends at zero, so one more step gives the last loss."""
    return min((done + 1) / (0.05 * STEPS + 1), 1) * (1 - done / STEPS)


tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_file=f"{sys.argv[1]}/tokenizer.json", pad_token="~", eos_token="~", chat_template=TEMPLATE
)
base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
model = peft.PeftModel.from_pretrained(base, HERE / "trained", is_trainable=True)
adam = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], RATE)
with tempfile.TemporaryDirectory() as folder:
    settings = trl.DPOConfig(
        folder,
        beta=BETA,
        max_steps=STEPS + 1,
        per_device_train_batch_size=len(ROWS),
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
    )
    trainer = trl.DPOTrainer(
        model,
        args=settings,
        train_dataset=datasets.Dataset(pyarrow.Table.from_pylist(ROWS), fingerprint="rows"),
        processing_class=tokenizer,
        optimizers=(adam, torch.optim.lr_scheduler.LambdaLR(adam, share_of_rate)),
    )
    trainer.train()
expected = {
    "made_by": f"trl {trl.__version__}",
    "template": TEMPLATE,
    "rows": ROWS,
    "settings": {"steps": STEPS, "batch": len(ROWS), "learning_rate": RATE, "beta": BETA},
    "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
}
(HERE / "dpo.json").write_text(json.dumps(expected) + "\n")
