"""What works on an engine from outside: checking, timing, tuning, replaying and prebuilding."""
