"""Where weights lie and how they are packed, as plain data. Nothing here imports onnx."""
