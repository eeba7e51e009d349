"""Loading, checking and simplifying ONNX models, and the symbolic sizes that plans are built on."""
