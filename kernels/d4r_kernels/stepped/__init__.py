"""The token layers of presets K, M and L in stepped arithmetic, which gives the same bits on any driver."""
