"""Flax NNX modules, one architecture a file. They know no format, kernel or device."""
