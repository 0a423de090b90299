"""Preset folders: the files that other runtimes load presets M and L from. See docs/captures.md."""

from d4r.captures.presets.folder import LDR, is_preset_folder, read, write

__all__ = ["LDR", "is_preset_folder", "read", "write"]
