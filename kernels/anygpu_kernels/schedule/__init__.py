"""Ordering steps, fusing them into kernels, and mapping their elements to threads."""
