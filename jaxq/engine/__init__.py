"""Continuous batching over a paged KV cache: tokens in, tokens out."""
