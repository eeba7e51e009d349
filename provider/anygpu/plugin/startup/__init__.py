"""The folder that `anygpu exec` puts on PYTHONPATH, so that every Python it leads to runs this `sitecustomize`."""
