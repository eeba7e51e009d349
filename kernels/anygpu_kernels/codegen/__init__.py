"""Writing the kernel IR for each fusion group."""
