"""Weights of a few bits, and the kernels that multiply by them without unpacking them in memory."""
