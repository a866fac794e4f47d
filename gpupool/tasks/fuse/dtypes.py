"""NumPy's dtypes in OpenCL C."""

from functools import cache
from string import Template
from typing import Any, TypeAlias

import numpy as np

from gpupool.tasks.fuse.refusal import CannotFuse

DType: TypeAlias = np.dtype[Any]

C_TYPES: dict[DType, str] = {
    np.dtype(np.bool): "uchar",
    np.dtype(np.int8): "char",
    np.dtype(np.uint8): "uchar",
    np.dtype(np.int16): "short",
    np.dtype(np.uint16): "ushort",
    np.dtype(np.int32): "int",
    np.dtype(np.uint32): "uint",
    np.dtype(np.int64): "long",
    np.dtype(np.uint64): "ulong",
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
    np.dtype(np.complex64): "float2",
    np.dtype(np.complex128): "double2",
}


def supported(dtype: DType, origin: str = "") -> DType:
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    if native not in C_TYPES:
        raise CannotFuse(
            f"the dtype {dtype}{origin}",
            "Convert the array first, with .astype(np.float32) for example, or use "
            "@gpupool.on_device.",
        )
    return native


def needs_fp64(dtype: DType) -> bool:
    return C_TYPES[dtype].startswith("double")


@cache
def instantiate(code: str, dtype: DType) -> str:
    """Fill in the placeholders that stand for a type in the operation table and the helpers."""
    return Template(code).substitute(
        T=C_TYPES[dtype],
        R=C_TYPES[dtype].removesuffix("2"),  # the type of a real part
        U="ulong" if dtype.itemsize == 8 else "uint",  # in which integer arithmetic wraps
        BITS=8 * dtype.itemsize,
        C=dtype.name,  # the prefix of the functions in complex.h
        F="" if needs_fp64(dtype) else "_F",  # the suffix of constants such as M_PI
    )


@cache
def cast_code(source: DType, target: DType) -> str:
    """The expression that converts `{0}` as `astype` does."""
    c_type = C_TYPES[target]
    real = "{0}.x" if source.kind == "c" else "{0}"
    if target.kind == "b":
        return "{0}.x != 0 || {0}.y != 0" if source.kind == "c" else "{0} != 0"
    if target.kind == "c":
        return f"convert_{c_type}({{0}})" if source.kind == "c" else f"({c_type})({{0}}, 0)"
    if source.kind in "fc" and target.kind in "iu":
        through = {"uint": "long", "long": "long", "ulong": "ulong"}.get(c_type, "int")
        return instantiate(f"to_{through}_$R({real})", source)
    return f"({c_type}){real}"
