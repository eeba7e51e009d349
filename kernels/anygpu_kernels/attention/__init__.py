"""Fused attention kernels."""
