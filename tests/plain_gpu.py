"""Making any device take the kernels of a GPU with no matrix units: packed halves, and Winograd wherever it can run."""

import contextlib
import dataclasses

import pytest
from claims import claim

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
    own = open_device(device).capabilities.architecture
    architecture = dataclasses.replace(own, packed_halves=True, splits_halves=False)
    with pytest.MonkeyPatch.context() as patch:
        opened = claim(patch, device, architecture=architecture, matrix=None, integer_matrix=None)
        patch.setattr(selection, "candidates", candidates)
        yield opened.capabilities.packed_halves
