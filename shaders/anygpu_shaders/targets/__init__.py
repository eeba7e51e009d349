"""Back ends, which print the kernel IR as SPIR-V or OpenCL C, and the lowerings that they need."""
