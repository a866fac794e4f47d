"""The lists in docs/fuse.md are the ones in the code."""

import re
from pathlib import Path

from gpupool.tasks.fuse.functions import FUNCTIONS, METHODS
from gpupool.tasks.fuse.operations import SCIPY_UFUNCS, UFUNCS

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/fuse.md").read_text()


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def tolerance(operation, kind, ulps):
    if kind not in operation.code:
        return "-"
    return f"{ulps or 'exact'}{' †' if kind in operation.cancels else ''}"


def table(operations):
    rows = {}
    for name, each in sorted(operations.items(), key=lambda x: (x[1].ulps, x[1].complex_ulps)):
        real = tolerance(each, "f", each.ulps) if "f" in each.code else "exact"
        rows.setdefault((real, tolerance(each, "c", each.complex_ulps)), []).append(name)
    return "".join(f"| {listed(names)} | {' | '.join(ulps)} |\n" for ulps, names in rows.items())


def sections():
    return [
        "| NumPy ufuncs | Real | Complex |\n|---|---|---|\n" + table(UFUNCS),
        "| `scipy.special` | Real | Complex |\n|---|---|---|\n" + table(SCIPY_UFUNCS),
        f"Other NumPy functions: {listed(sorted(each.__name__ for each in FUNCTIONS))}.\n",
        f"Array methods and attributes: {listed(sorted({*METHODS, 'dtype', 'size'}))}.\n",
    ]


def test_the_page_lists_every_function_and_tolerance():
    for section in sections():
        assert section + "\n" in PAGE, f"docs/fuse.md should contain:\n\n{section}"


def test_the_page_lists_every_function_of_the_complex_header():
    header = (ROOT / "gpupool/include/gpupool/complex.h").read_text()
    public = set(re.findall(r"static inline \S+ GP\(([a-z]+)\)", header))
    assert public == set(re.findall(r"`complex64_([a-z]+)\(", PAGE))
