"""Text in and out of a language model: tokens, scheduling, the KV cache and sampling."""
