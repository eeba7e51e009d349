"""Devices: discovery, memory, transfers, and a runtime for each API."""
