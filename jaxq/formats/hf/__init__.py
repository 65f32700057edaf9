"""Hugging Face folders: safetensors beside a `config.json`, in floats or quantized."""
