"""Serving from several hosts, which process 0 keeps in step."""
