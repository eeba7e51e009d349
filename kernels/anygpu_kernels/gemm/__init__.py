"""GEMM: the tiled main loop that MatMul, convolution and attention share."""
