"""A kernel's parameters, and which NumPy values fit them."""

from __future__ import annotations

import math
import operator
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

_ELEMENTS = {
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "long": "i8",
    "ulong": "u8",
    "half": "f2",
    "float": "f4",
    "double": "f8",
}
_COMPLEX = {"cfloat_t": "c8", "cdouble_t": "c16", "complex64_t": "c8", "complex128_t": "c16"}


def builtin_type(name: str) -> tuple[np.dtype[Any], int] | None:
    """The dtype and vector width of a type that OpenCL C or a complex header defines."""
    if name in _COMPLEX:
        return np.dtype(_COMPLEX[name]), 1
    match = re.fullmatch(r"([a-z]+)(2|3|4|8|16|)", name.replace("unsigned ", "u"))
    if match and match[1] in _ELEMENTS:
        return np.dtype(_ELEMENTS[match[1]]), int(match[2] or 1)
    return None


@dataclass(frozen=True)
class Parameter:
    name: str
    space: str  # "global", "constant", "local", or "private" for one passed by value
    const: bool
    type_name: str  # as declared, without the star
    dtype: np.dtype[Any] | None  # of one component; None for a struct or void
    lanes: int  # the components that one element takes in memory: 4 for a float3
    size: int  # of one element in bytes; 0 for void

    @property
    def declared(self) -> str:
        return self.type_name + ("" if self.space == "private" else "*")

    @property
    def width(self) -> int:
        """The components that the kernel sees: 3 for a float3, where its name says so."""
        return 3 if self.lanes == 4 and self.type_name.endswith("3") else self.lanes

    def lanes_in(self, dtype: np.dtype[Any]) -> int | None:
        """How many values of `dtype` make one element, or None if it is the wrong dtype."""
        if self.dtype is None:
            fits = self.size == 0 or (dtype.names is not None and dtype.itemsize == self.size)
            return 1 if fits else None
        if dtype == self.dtype:
            return self.lanes
        if self.lanes == 1 or dtype.itemsize != self.size:
            return None
        if dtype.kind == "c":
            return 1 if self.lanes == 2 and self.dtype.kind == "f" else None
        # pyopencl.cltypes describes vectors as structured dtypes
        return 1 if dtype.names and all(dtype[n] == self.dtype for n in dtype.names) else None

    def encode(self, value: Any, dtype: np.dtype[Any] | None = None) -> bytes:
        """The bytes of a by-value argument. Raises TypeError or ValueError if it does not fit."""
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value[()]
        if dtype is not None and self.lanes_in(dtype) != self.lanes:
            return self._reinterpreted(value, dtype)
        if isinstance(value, np.void):
            native = value.dtype.newbyteorder("=")
            if self.lanes_in(native) is None:
                raise TypeError("its dtype has another layout")
            return np.array(value, native).tobytes()
        if self.dtype is None:
            if isinstance(value, tuple) and dtype is not None:
                return np.array(value, dtype).tobytes()
            raise TypeError(f"it needs a structured NumPy scalar of {self.size} bytes")
        if self.lanes == 1:
            return _exactly(value, self.dtype)
        if self.lanes == 2 and isinstance(value, complex | np.complexfloating):
            value = (value.real, value.imag)
        if np.shape(value) != (self.width,) and np.shape(value) != (self.lanes,):
            raise TypeError(f"it needs {self.width} numbers")
        return b"".join(_exactly(part, self.dtype) for part in value).ljust(self.size, b"\0")

    def _reinterpreted(self, value: Any, dtype: np.dtype[Any]) -> bytes:
        """The value in a dtype that the user chose over the declared type."""
        if dtype.kind in "iufc":
            data = b"".join(_exactly(part, dtype) for part in np.array(value, object).flat)
        else:
            data = np.array(value, dtype).tobytes()
        if len(data) != self.size:
            raise TypeError(f"as {dtype} it takes {len(data)} bytes, not {self.size}")
        return data


def _exactly(value: Any, dtype: np.dtype[Any]) -> bytes:
    is_number = isinstance(value, int | float | complex | np.number | np.bool_)
    if not is_number or isinstance(value, np.timedelta64):  # NumPy counts it as an integer
        raise TypeError("it is not a number")
    if dtype.kind != "c" and isinstance(value, complex | np.complexfloating):
        raise TypeError("it is complex")
    if dtype.kind in "iu":
        if not hasattr(value, "__index__"):
            if not (math.isfinite(value) and value == int(value)):
                raise ValueError("it is not a whole number")
            value = int(value)
        try:
            return operator.index(value).to_bytes(
                dtype.itemsize, "little", signed=dtype.kind == "i"
            )
        except OverflowError:
            raise ValueError("it is out of range") from None
    try:
        with np.errstate(over="raise", under="ignore"):
            return np.array(value).astype(dtype).tobytes()
    except (FloatingPointError, OverflowError):
        raise ValueError("it is out of range") from None
