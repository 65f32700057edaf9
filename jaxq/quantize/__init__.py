"""Recipes, which say how each layer is rounded."""
