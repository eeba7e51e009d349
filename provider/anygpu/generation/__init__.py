"""Generating tokens and text with a decoder-only language model."""
