"""Graph builders, one module for each architecture."""
