"""The kernels round a temporal upscaler's network."""
