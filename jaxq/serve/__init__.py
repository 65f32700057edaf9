"""The HTTP APIs over loaded models. Start them with `python -m jaxq.serve`."""
