"""Whether a kernel could tell that its grid was launched in parts. In doubt, it could."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

_SEES_THE_GRID = re.compile(r"\bget_(?!global_id\b)|local|barrier|group|include|asm|builtin|##")
_TEXT = re.compile(r"""//.*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""")
_MAY_HIDE_BRACES = re.compile(r"#.*([{}]|kernel)|##|include|\?\?|<%|%>|%:")
_LANDMARK = re.compile(r"kernel\s+void\s+(\w+)|[{};#]")


def may_see_the_grid(source: str, name: str, options: Sequence[str]) -> bool:
    code = _TEXT.sub(" ", re.sub(r"\r\n?", "\n", source).replace("\\\n", ""))
    flags = " ".join(options)
    if not _MAY_HIDE_BRACES.search(f"{code}\n#{flags}"):
        code = _without_other_kernels(code, name, Counter(re.findall(r"\w+", f"{code} {flags}")))
    return bool(_SEES_THE_GRID.search(f"{code} {flags}"))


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
