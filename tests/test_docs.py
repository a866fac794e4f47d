"""Each page's Python blocks run, as one script."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTIONAL = {"dask", "distributed", "h5py", "matplotlib", "reikna", "scipy", "skimage", "zarr"}


def code_of(page):
    """The blocks, with blank lines for the prose, so that a traceback gives the page's lines."""
    lines, indent = [], None
    for line in page.splitlines():
        if line.strip().startswith("```"):
            indent = line.index("`") if line.strip() == "```python" else None
            line = ""
        lines.append("" if indent is None else line[indent:])
    return "\n".join(lines).rstrip()


def name_of(page):
    return str(page.relative_to(ROOT))


def test_only_python_blocks_are_taken():
    page = "a\n```python\nx = 1\n```\n```text\nb\n```\n- c\n  ```python\n  y = 2\n  ```\n"
    assert code_of(page) == "\n\nx = 1\n\n\n\n\n\n\ny = 2"


@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p.read_text())], ids=name_of)
def test_the_page_runs(page, script, tmp_path):
    code = code_of(page.read_text())
    imported = set(re.findall(r"^\s*(?:from|import) (\w+)", code, re.MULTILINE))
    if missing := [name for name in imported & OPTIONAL if not find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    # Dask leaves its scratch folder behind.
    script(code, env={"DASK_TEMPORARY_DIRECTORY": os.fspath(tmp_path)}, timeout=170)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
