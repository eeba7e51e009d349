"""onnxruntime's `print_debug_info` asks these for their versions. That alone must not put them into a program."""

excludedimports = ["tensorflow", "torch", "transformers"]
