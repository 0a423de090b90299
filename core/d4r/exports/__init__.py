"""Writes a compiled model together with a host that runs it without Python."""
