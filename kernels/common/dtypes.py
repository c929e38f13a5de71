"""The element types, and their names in types.cl."""

import ml_dtypes
import numpy as np

from graphconv.scheduler.plan.tasks import DType

FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
BOOL: DType = np.dtype(np.bool_)

KERNEL_NAMES: dict[DType, str] = {
    FLOAT16: "f16",
    BFLOAT16: "bf16",
    FLOAT32: "f32",
    FLOAT64: "f64",
    INT8: "i8",
    INT32: "i32",
    INT64: "i64",
    BOOL: "u8",
    np.dtype(np.int16): "i16",
    **{np.dtype(f"uint{bits}"): f"u{bits}" for bits in (8, 16, 32, 64)},
}


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def accumulator(dtype: DType) -> DType:
    """The type that sums of `dtype` products are kept in."""
    if dtype in (INT8, INT32):
        return INT32
    return FLOAT64 if dtype == FLOAT64 else FLOAT32
