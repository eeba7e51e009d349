"""The compiler: from a model to executables. A start with a warm cache imports none of it."""
