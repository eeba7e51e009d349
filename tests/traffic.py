"""Counting what crosses between the host and a device."""

from anygpu.device.discovery import open_device


class Traffic:
    """Bytes `up` and `down`, and `submits`, since it was made or cleared."""

    def __init__(self, device, monkeypatch):
        opened = open_device(device)
        self._submit = opened.submit
        monkeypatch.setattr(opened, "has_unified_memory", False)
        monkeypatch.setattr(opened, "submit", self._counted)
        self.clear()

    def clear(self):
        self.up = self.down = self.submits = 0

    def _counted(self, uploads=(), recording=None, parameters=None, downloads=(), holds=None):
        self.up += sum(copy.range.size for copy in uploads)
        self.down += sum(copy.range.size for copy in downloads)
        self.submits += 1
        return self._submit(uploads, recording, parameters, downloads, holds)
