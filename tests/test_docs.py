"""Every `python` block in the README and the docs runs, as a script of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import millstream as ms

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!\w+:)([^)#]+)")

EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(BLOCK.findall(page.read_text(encoding="utf-8")), 1)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(code, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(code, encoding="utf-8")
    run = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    assert [link for link in LINK.findall(prose) if not (page.parent / link).exists()] == []


def test_the_reference_has_every_public_name():
    names = set()
    for module in (ms, ms.testing):
        names.update(module.__all__)
    for kind in (ms.Buffer, ms.Communicator, ms.Device, ms.Kernel, ms.Queue, ms.Task, ms.Trace):
        names.update(name for name in dir(kind) if name[0] != "_" and hasattr(kind, name))
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert names - set(re.findall(r"\w+", reference)) == set()
