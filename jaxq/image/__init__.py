"""Image models, from prompt to picture."""
