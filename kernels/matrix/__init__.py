"""Matrix products: one tiled main loop for MatMul, convolution and attention."""
