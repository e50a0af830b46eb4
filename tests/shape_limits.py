"""Padding and device limits under which a toy run compiles few programs.

A sampler compiles its decoding loop again whenever a cache dimension doubles, and each length bucket is
another program. tests/generate and tests/ops/test_batching.py test that growth, so recipes need not repeat it.
"""

from contextlib import contextmanager

import jax
import pytest

from jaxmem.generate.sampler import Sampler
from jaxmem.ops import batching
from jaxmem.train import batch_shape

MIN_PROGRAM_LENGTH = 128


@contextmanager
def limit_shapes(device_count, min_length):
    """Build meshes from `device_count` devices, and pad batches and sampler caches to `min_length`."""
    get_devices, ensure_capacity = jax.devices, Sampler._ensure_capacity

    def get_first_devices(backend=None):
        return get_devices(backend) if backend else get_devices()[:device_count]

    def preallocate_cache(self, num_groups=0, prefix_length=0, suffix_length=0, program_length=0):
        num_groups = num_groups and self._max_groups
        prefix_length, suffix_length = max(prefix_length, min_length), max(suffix_length, min_length)
        ensure_capacity(self, num_groups, prefix_length, suffix_length, max(program_length, MIN_PROGRAM_LENGTH))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", get_first_devices)
        patch.setattr(Sampler, "_ensure_capacity", preallocate_cache)
        patch.setattr(batching, "MIN_BUCKET_LENGTH", min_length)
        patch.setattr(batch_shape, "MIN_BUCKET_LENGTH", min_length)
        yield
