"""Tools that observe a session: comparison with onnxruntime, and profiling."""
