"""OpenAI's HTTP API over loaded models. Start it with `python -m jaxq.serve`."""
