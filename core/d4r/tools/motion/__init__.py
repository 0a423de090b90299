"""Checks the motion and the jitter of a frames.json against its pictures."""
