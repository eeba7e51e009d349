"""Executables: the compiler's output as plain data, and the disk cache that keeps it."""
