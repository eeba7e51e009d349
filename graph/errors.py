"""The errors that anygpu raises on purpose."""


class Error(Exception):
    """The base of every error raised on purpose. Its message is one line that names the cause."""


class Unsupported(Error):
    """The node is valid, but has no kernel for these types, shapes or attributes."""
