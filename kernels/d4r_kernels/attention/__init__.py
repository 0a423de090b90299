"""Attention between pixels, whose scores never reach device memory, and attention across channels."""
