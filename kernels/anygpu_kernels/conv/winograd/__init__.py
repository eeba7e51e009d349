"""Winograd convolution: fewer multiplications for 3 x 3 windows."""
