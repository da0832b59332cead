"""The ctypes twins that are read from the kernels' source. The emulator checks their layout."""

import pytest

from roikernels._cuda.launching import Plan
from roikernels._cuda.structs import parameters_of


def test_a_misspelt_field_is_refused():
    assert Plan("copying/zero.cu", "zero", {"THREADS": 32}, bytes=3).template.bytes == 3
    with pytest.raises(AttributeError, match="size"):
        Plan("copying/zero.cu", "zero", {"THREADS": 32}, size=3)


def test_a_missing_entry_point_is_named():
    with pytest.raises(LookupError, match="fill"):
        parameters_of("copying/zero.cu", "fill")
