"""The kernel IR: types, statements and what a device can do with them."""
