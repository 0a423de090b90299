"""The engine: checks frames, compiles for them, and sees them through a device."""
