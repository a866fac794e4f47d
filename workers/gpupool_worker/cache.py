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
from xxhash import xxh3_128_digest

_CHECKSUM_BYTES = 16
_theirs: Any = pyopencl.cache


def install() -> None:
    uncached = functools.partial(_theirs.create_built_program_from_source_cached, cache_dir=False)
    _theirs.create_built_program_from_source_cached = functools.partial(_build, uncached)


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
        return uncached(context, source, options, devices)

    text = source.encode() if isinstance(source, str) else source
    headers = [checksum for *_, checksum in _theirs.get_dependencies(text, include_path or [])]
    key = _theirs.get_cache_key(devices[0], options + repr(headers).encode(), text)
    entry = Path(cache_dir or platformdirs.user_cache_dir("gpupool"), f"{key}.program")
    with contextlib.suppress(OSError, cl.Error):
        content = entry.read_bytes()
        if content[:_CHECKSUM_BYTES] == xxh3_128_digest(binary := content[_CHECKSUM_BYTES:]):
            program = _theirs._cl._Program(context, devices, [binary])
            program.build(options, devices)
            return program, True

    program, _ = uncached(context, source, options, devices)
    with contextlib.suppress(OSError, cl.Error):
        binary = program.get_info(cl.program_info.BINARIES)[0]
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_bytes(xxh3_128_digest(binary) + binary)
    return program, False
