"""Replays executables on a device. It knows no graph, schedule or kernel."""
