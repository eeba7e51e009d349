"""The Vulkan back end."""

import sys

from .loader import import_binding, macos_loaders

if sys.platform == "darwin":
    import_binding(macos_loaders())
