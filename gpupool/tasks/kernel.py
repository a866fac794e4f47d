"""OpenCL C as a task."""

from __future__ import annotations

import abc
import os
import re
import shlex
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xxhash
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
            if "\0" in source:
                raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.")
        if not isinstance(source, str):
            raise TypeError(f"a kernel's source is text or a Path, not {type(source).__name__}.")
        if not self.path and "(" not in source and "#" not in source:
            raise ValueError(f"{source!r} is not OpenCL C. For a file, pass Path({source!r}).")
        if shape is not None and grid is None:
            raise TypeError(
                "a Kernel with shape= also needs grid=, since one work-item per input element "
                "may not suit its outputs. For example: grid=lambda x: x.shape[0]."
            )
        self.source = source.removeprefix("\ufeff")
        # Programs are cached by their text, and an edited header must not find the old one.
        if "include" in source and (headers := _headers(self.source, self._include_folders())):
            self.source += f"\n// headers: {xxhash.xxh3_64_hexdigest(b''.join(headers))}\n"
        self.name = name
        named = re.findall(r"kernel\s+void\s+(\w+)", self.source)
        self.label = name or (named[0] if len(named) == 1 else "kernel")  # for messages
        self.out = None if out is None else _names(out)
        self.inout = _names(inout)
        self.shape, self.grid, self.local = shape, grid, local
        self.dtypes = {key: np.dtype(dtype) for key, dtype in (dtypes or {}).items()}

    def _include_folders(self) -> list[Path]:
        return [Path(self.path).parent, *separate_includes(self.options)[0]]

    def _settings(self) -> dict[str, Any] | None:
        """All of it that may change between calls, if that is known."""
        return vars(self) if type(self) is Kernel else None

    def arrange(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        """In the worker: the kernel's arguments for one call. It reads no array's content."""
        return Call(args, kwargs, self.shape, self.grid)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a Kernel runs in a pool: use pool.submit(kernel, ...).result().")

    def __repr__(self) -> str:
        return f"<Kernel {self.label}>"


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
    return tuple(shlex.split(options) if isinstance(options, str) else map(str, options))


def separate_includes(options: Sequence[str]) -> tuple[list[Path], list[str]]:
    """The folders that -I names, and the other options."""
    folders, others, remaining = [], [], iter(options)
    for option in remaining:
        if option.startswith("-I"):
            folders.append(Path(option[2:] or next(remaining, "")))
        else:
            others.append(option)
    return folders, others


def _headers(source: str, folders: list[Path]) -> list[bytes]:
    """The content of each file that the source includes, directly or not."""
    found: dict[Path, bytes] = {}
    unread = [(source, folders[0])]
    for text, beside in unread:
        for name in re.findall(r'#\s*include\s*["<]([^">\n]+)', text):
            for path in ((folder / name).resolve() for folder in (beside, *folders)):
                if path not in found and path.is_file():
                    found[path] = path.read_bytes()
                    unread.append((found[path].decode(errors="replace"), path.parent))
    return list(found.values())


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
