"""The JAX inference stack for quantized models."""
