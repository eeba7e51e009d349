"""onnx-ir can wrap torch's tensors. That alone must not put gigabytes into a program that never imports torch."""

excludedimports = ["torch"]
