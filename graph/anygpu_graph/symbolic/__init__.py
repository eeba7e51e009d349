"""Symbolic sizes, their guards, and ONNX's shape rules over them."""
