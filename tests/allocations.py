"""Counting what is really allocated, at the device interface."""

import weakref


class Allocations:
    """The bytes of the buffers made through one of a device's methods, from now on."""

    def __init__(self, device, method="allocate"):
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0
        self._allocate = getattr(device, method)

    def __call__(self, size):
        buffer = self._allocate(size)
        self.sizes[buffer] = size
        self.peak = max(self.peak, self.now)
        return buffer

    @property
    def now(self):
        return sum(list(self.sizes.values()))
