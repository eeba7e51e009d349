"""Making any device take the kernels of a GPU with no matrix units: packed halves, and Winograd wherever it can run."""

import contextlib
import dataclasses

import pytest

from anygpu.device.discovery import open_device
from anygpu_kernels.conv.winograd import selection
from anygpu_kernels.conv.winograd.blocks import Blocks
from anygpu_kernels.conv.winograd.transforms import F2, F4
from anygpu_shaders.language import F16X2


def small_blocks(layer, _):
    """They compile quickly. Some layers split their channels."""
    transforms = F2 if layer.arithmetic.operand is F16X2 else F4
    return [Blocks(transforms, 3, 2, 8, 4, 4, split_k=2 if layer.words % 12 == 0 else 1)]


@contextlib.contextmanager
def plain_gpu(device, candidates=small_blocks):
    """Yields whether the device has packed halves."""
    opened = open_device(device)
    architecture = dataclasses.replace(opened.capabilities.architecture, packed_halves=True, splits_halves=False)
    capabilities = dataclasses.replace(opened.capabilities, architecture=architecture, matrix=None, integer_matrix=None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opened, "capabilities", capabilities)
        patch.setattr(selection, "candidates", candidates)
        yield capabilities.packed_halves
