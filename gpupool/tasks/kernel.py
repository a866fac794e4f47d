"""OpenCL C as a task."""

from __future__ import annotations

import abc
import os
import shlex
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

Extent: TypeAlias = int | Sequence[int] | Callable[..., int | Sequence[int]]


class Kernel:
    """An OpenCL C kernel, which the pool launches once for each call. See docs/tasks.md."""

    zeroed = True  # outputs start as zeros
    elementwise = False  # calls with equally shaped arrays may be merged into one flat launch
    needs_fp64 = False
    exact = False  # build with correctly rounded float32 division and square root, where possible

    def __init__(
        self,
        source: str | os.PathLike[str],
        name: str | None = None,
        *,
        out: str | Sequence[str] | None = None,
        inout: str | Sequence[str] = (),
        shape: Extent | Mapping[str, Extent] | None = None,
        grid: Extent | None = None,
        local: Extent | None = None,
        dtypes: Mapping[str, DTypeLike] | None = None,
        options: str | Sequence[str] = (),
    ) -> None:
        self.options = split_options(options)
        self.path = ""
        if isinstance(source, os.PathLike):
            path = Path(source).absolute()
            self.path = str(path)
            source = path.read_text(encoding="utf-8", errors="replace")
        if not isinstance(source, str):
            raise TypeError(f"a kernel's source is text or a Path, not {type(source).__name__}.")
        if "(" not in source and "#" not in source:
            raise ValueError(f"{source!r} is not OpenCL C. For a file, pass Path({source!r}).")
        if shape is not None and grid is None:
            raise TypeError(
                "a Kernel with shape= also needs grid=, since one work-item per input element "
                "may not suit its outputs. For example: grid=lambda x: x.shape[0]."
            )
        self.source = source.removeprefix("\ufeff")
        self.name = name
        self.out = None if out is None else _names(out)
        self.inout = _names(inout)
        self.shape, self.grid, self.local = shape, grid, local
        self.dtypes = {key: np.dtype(dtype) for key, dtype in (dtypes or {}).items()}

    def arrange(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        """In the worker: turn one call's arguments into the kernel's. For subclasses."""
        return Call(args, kwargs, self.shape, self.grid)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a Kernel runs in a pool: use pool.submit(kernel, ...).result().")

    def __repr__(self) -> str:
        return f"<Kernel {self.name or Path(self.path).name}>".replace(" >", ">")


class Call:
    """One call of a kernel. `finish` turns its fetched outputs into the result, on the host."""

    __slots__ = ("args", "finish", "grid", "kwargs", "shape")

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        shape: Extent | Mapping[str, Extent] | None,
        grid: Extent | None,
        finish: Callable[..., Any] | None = None,
    ) -> None:
        self.args, self.kwargs, self.shape, self.grid = args, kwargs, shape, grid
        self.finish = finish


class Template(abc.ABC):
    """A task that the caller turns into a Kernel, once per signature in each call of the pool."""

    @abc.abstractmethod
    def signature(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable: ...

    @abc.abstractmethod
    def specialize(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Kernel: ...


class Local:
    """The argument for a `local` pointer: this many bytes for each work-group."""

    def __init__(self, nbytes: int) -> None:
        if nbytes <= 0:
            raise ValueError(f"Local needs a positive number of bytes, not {nbytes}.")
        self.nbytes = int(nbytes)


def split_options(options: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(shlex.split(options) if isinstance(options, str) else options)


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
