"""Tools that work on an engine from outside: checking, timing, tuning and prebuilding."""
