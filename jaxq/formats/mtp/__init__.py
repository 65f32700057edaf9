"""A language model's multi-token prediction (MTP) head, in each format."""
