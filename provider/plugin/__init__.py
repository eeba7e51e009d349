"""The onnxruntime plugin."""
