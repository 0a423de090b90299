"""Preset folders: the files that other runtimes load presets K, M and L from. See docs/captures.md."""

from d4r.captures.presets.choice import OPTIONAL, is_preset_folder, read, write

__all__ = ["OPTIONAL", "is_preset_folder", "read", "write"]
