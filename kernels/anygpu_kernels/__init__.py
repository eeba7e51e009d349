"""Operators as lazy tensors, and the fusion that turns them into kernels."""
