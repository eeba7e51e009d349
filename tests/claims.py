"""Making a device claim other capabilities than its own."""

import dataclasses

from anygpu.device.discovery import open_device


def claim(monkeypatch, device, **changes):
    """Return the opened device."""
    opened = open_device(device)
    monkeypatch.setattr(opened, "capabilities", dataclasses.replace(opened.capabilities, **changes))
    return opened
