"""Effects on a picture, and the one kernel that a chain of them becomes."""
