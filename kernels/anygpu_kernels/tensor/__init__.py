"""Lazy tensors: what operators build, before anything is scheduled."""
