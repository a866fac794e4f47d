"""Whether a kernel could tell that its launch was split or shared. In doubt, it could."""

from __future__ import annotations

import functools
import re
from collections import Counter

_SEES_THE_GRID = re.compile(r"\bget_(?!global_id\b)|local|barrier|group|include|asm|builtin|##")
_OWN_AXES = re.compile(r"\bget_global_(id|size)\s*\(\s*[01]\s*\)")
_SEES_OTHER_ROWS = re.compile(r"get_global_id|printf|cl-std")  # newer OpenCL has global variables
_MACRO = re.compile(r"(?:define|-D)\s*(\w+)")
_TEXT = re.compile(r"""//.*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""")
_MAY_HIDE_BRACES = re.compile(r"#.*([{}]|kernel)|##|include|\?\?|<%|%>|%:")
_LANDMARK = re.compile(r"kernel\s+void\s+(\w+)|[{};#]")


@functools.lru_cache(256)
def reachable_code(source: str, name: str, options: tuple[str, ...]) -> str:
    """What the other functions here read: the text that may bear on a kernel, and its options."""
    code = _TEXT.sub(" ", re.sub(r"\r\n?", "\n", source).replace("\\\n", ""))
    flags = " ".join(options)
    if not _MAY_HIDE_BRACES.search(f"{code}\n#{flags}"):
        code = _without_other_kernels(code, name, Counter(re.findall(r"\w+", f"{code} {flags}")))
    return f"{code} {flags}"


def can_be_split(code: str) -> bool:
    return not _SEES_THE_GRID.search(code)


def can_share_a_launch(code: str, wrapper: str) -> bool:
    """With other rows, along the grid's third axis, through a wrapper that follows the code."""
    if not set(_MACRO.findall(code)).isdisjoint(re.findall(r"\w+", wrapper)):
        return False
    rest = _OWN_AXES.sub(" ", code)
    return can_be_split(rest) and not _SEES_OTHER_ROWS.search(rest)


def reads_its_size(code: str) -> bool:
    return "get_global_size" in code


def _without_other_kernels(code: str, name: str, mentions: Counter[str]) -> str:
    """Less each kernel that nothing calls, and that has no directive in it."""
    kept, copied, depth, start = [], 0, 0, None
    for mark in _LANDMARK.finditer(code):
        if other := mark[1]:
            start, depth = mark.start() if other != name and mentions[other] == 1 else None, 0
        depth += (mark[0] == "{") - (mark[0] == "}")
        if mark[0] == "#" or (mark[0] == ";" and not depth):
            start = None
        elif mark[0] == "}" and not depth and start is not None:
            kept.append(code[copied:start])
            copied, start = mark.end(), None
    return " ".join([*kept, code[copied:]]) if mentions[name] else code
