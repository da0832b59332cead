"""These rules say which element types are read, returned and summed."""

from functools import cache

import numpy as np

from roikernels._core.device import DType

BOOL, UINT8, UINT16 = np.dtype(np.bool_), np.dtype(np.uint8), np.dtype(np.uint16)
INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
# A plain float32 sum of more terms than this can drift past 1e-5, so the CPU sums them in float64.
LONG_SUM = 256
# A float32 sum of this many terms is within 1e-4, as a pixel's gradient must be.
MOST_TERMS = 2048
# This decorates NumPy code that treats NaN and infinity as values like any other.
quietly = np.errstate(all="ignore")


@cache
def is_floating(dtype: DType) -> bool:
    return dtype.name in ("float16", "bfloat16", "float32", "float64")


@cache
def is_real(dtype: DType) -> bool:
    return dtype.kind in "biuf" or is_floating(dtype)


@cache
def is_feature_type(dtype: DType) -> bool:
    return is_real(dtype) and dtype.itemsize <= 8


@cache
def native_type(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


@cache
def mean_type(dtype: DType) -> DType:
    """Return the type of an average of `dtype`, and of its gradient."""
    return native_type(dtype) if is_floating(dtype) else np.result_type(dtype, FLOAT32)


@cache
def sum_type(dtype: DType) -> DType:
    """Return the type of the sums and the positions for features of `dtype`."""
    return FLOAT64 if mean_type(dtype) == FLOAT64 else FLOAT32


@cache
def averaged_type(dtype: DType) -> DType:
    """Return the type in which an averaging engine reads features of `dtype`."""
    return UINT8 if dtype == UINT8 else mean_type(dtype)
