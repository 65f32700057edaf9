"""Language models: one decoder, and a file for each family."""
