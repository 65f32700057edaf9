"""Embedding models: a BERT encoder or a decoder, and the steps that make one vector of its states."""
