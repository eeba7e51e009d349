"""Hooks that run before PyInstaller looks for each of our packages."""
