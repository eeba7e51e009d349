"""A kernel language, its maths library, and its SPIR-V and OpenCL C back ends."""
