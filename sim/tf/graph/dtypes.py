"""TensorFlow's element types."""

from enum import Enum
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike


class DType(Enum):
    """Named and numbered as in TensorFlow's DataType, without the `DT_`."""

    INVALID = 0
    FLOAT = 1
    DOUBLE = 2
    INT32 = 3
    UINT8 = 4
    INT16 = 5
    INT8 = 6
    STRING = 7
    COMPLEX64 = 8
    INT64 = 9
    BOOL = 10
    QINT8 = 11
    QUINT8 = 12
    QINT32 = 13
    BFLOAT16 = 14
    QINT16 = 15
    QUINT16 = 16
    UINT16 = 17
    COMPLEX128 = 18
    HALF = 19
    RESOURCE = 20
    VARIANT = 21
    UINT32 = 22
    UINT64 = 23
    FLOAT8_E5M2 = 24
    FLOAT8_E4M3FN = 25
    FLOAT8_E4M3FNUZ = 26
    FLOAT8_E4M3B11FNUZ = 27
    FLOAT8_E5M2FNUZ = 28
    INT4 = 29
    UINT4 = 30
    INT2 = 31
    UINT2 = 32
    FLOAT4_E2M1FN = 33

    @property
    def numpy(self) -> np.dtype[Any]:
        """Strings are object arrays of bytes. Quantized types are their integers; handles are objects too."""
        return _NUMPY[self]

    @staticmethod
    def of(dtype: DTypeLike) -> "DType":
        found = np.dtype(dtype)
        return DType.STRING if found.kind in "OSU" else _FROM_NUMPY[found]

    def __str__(self) -> str:
        return _SPELLINGS.get(self, self.name.lower())


_SPELLINGS = {DType.FLOAT: "float32", DType.DOUBLE: "float64", DType.HALF: "float16"}
_OBJECTS = (DType.INVALID, DType.STRING, DType.RESOURCE, DType.VARIANT)


def _numpy_type(dtype: DType) -> np.dtype[Any]:
    name = "object" if dtype in _OBJECTS else str(dtype).removeprefix("q")
    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name, name))
    return found


_NUMPY = {dtype: _numpy_type(dtype) for dtype in DType}
_FROM_NUMPY = {numpy: dtype for dtype, numpy in _NUMPY.items() if not dtype.name.startswith("Q")}
