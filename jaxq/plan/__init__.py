"""Compiling a model for hardware that is not here."""
