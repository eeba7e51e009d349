"""The limits on a model's size. Each is far above what real models need, and docs/limits.md lists them."""

MOST_ELEMENTS = 2**31 - 1  # Kernels count with 32 bits.
LARGEST_FILE = 2**31 - 1  # Protobuf's own limit. External data does not count.
MOST_NODES = 200_000  # With every call of a function written out.
DEEPEST_NESTING = 30  # Subgraphs and calls together.
MOST_SPARSE_ELEMENTS = 1 << 27  # In all. Sparse constants are made dense.
