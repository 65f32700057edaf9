"""Text in and out of a language model: tokens, templates, dialects, grammars and conversations."""
