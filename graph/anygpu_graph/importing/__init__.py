"""Reading an ONNX file into a checked onnx-ir graph."""
