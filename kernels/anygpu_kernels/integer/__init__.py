"""GEMMs and convolutions of 8-bit integers, on dot products and matrix instructions. Their sums are exact."""
