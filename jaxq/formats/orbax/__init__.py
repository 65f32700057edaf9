"""jaxq's own container: an Orbax checkpoint with a description beside it."""
