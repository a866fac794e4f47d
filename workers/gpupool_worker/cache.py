"""A compiler cache that a killed worker cannot jam, in place of pyopencl's.

pyopencl's has a lock file that only its maker removes, and trusts a binary that is half written.
Here an entry is one file that begins with its own checksum. So it needs no lock: whatever a
killed or a rival writer leaves is either whole, or a miss.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import platformdirs
import pyopencl as cl
import pyopencl.cache
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

_CHECKSUM_BYTES = 16
_theirs: Any = pyopencl.cache
_entries: dict[int, Path | None] = {}  # by the address of each program built here


def install() -> None:
    uncached = functools.partial(_theirs.create_built_program_from_source_cached, cache_dir=False)
    _theirs.create_built_program_from_source_cached = functools.partial(_build, uncached)


def beside(program: Any, name: str) -> Path | None:
    """The place for a further entry about a program. None if the program is not cached here."""
    entry = _entries.get(program.int_ptr)
    return entry and entry.with_suffix(f".{xxh3_128_hexdigest(name.encode())}")


def read(entry: Path) -> bytes:
    """Its content, or nothing if it is missing or damaged."""
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        if stored[:_CHECKSUM_BYTES] == xxh3_128_digest(content := stored[_CHECKSUM_BYTES:]):
            return content
    return b""


def write(entry: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_bytes(xxh3_128_digest(content) + content)


def _build(
    uncached: Callable[..., tuple[Any, bool]],
    context: Any,
    source: str | bytes,
    options: bytes,
    devices: Sequence[Any] | None = None,
    cache_dir: Any = None,
    include_path: Sequence[str] | None = None,
) -> tuple[Any, bool]:
    """The built program, and whether the cache had it."""
    devices = devices or context.devices
    if cache_dir is False or len(devices) > 1:
        program, _ = uncached(context, source, options, devices)
        _entries[program.int_ptr] = None
        return program, False

    text = source.encode() if isinstance(source, str) else source
    headers = [checksum for *_, checksum in _theirs.get_dependencies(text, include_path or [])]
    key = _theirs.get_cache_key(devices[0], options + repr(headers).encode(), text)
    entry = Path(cache_dir or platformdirs.user_cache_dir("gpupool"), f"{key}.program")
    with contextlib.suppress(cl.Error):
        if binary := read(entry):
            program = _theirs._cl._Program(context, devices, [binary])
            program.build(options, devices)
            _entries[program.int_ptr] = entry
            return program, True

    program, _ = uncached(context, source, options, devices)
    _entries[program.int_ptr] = entry
    with contextlib.suppress(cl.Error):
        write(entry, program.get_info(cl.program_info.BINARIES)[0])
    return program, False
