"""QLoRA: training a LoRA on a base that stays quantized, and folding one into that base."""
