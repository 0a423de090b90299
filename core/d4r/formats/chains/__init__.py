"""Effect chains, as s-expressions, JSON or Python lists. See docs/effects.md."""

from d4r.formats.chains.sources import ChainSource, read_chain
from d4r.formats.chains.steps import Chain

__all__ = ["Chain", "ChainSource", "read_chain"]
