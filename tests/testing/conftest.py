import re
import subprocess
import sys
import tempfile
import textwrap

import pytest

# Much of a short session's time would go on collecting garbage among the modules that it imports,
# and on Hypothesis, which pytest-trio imports if it can.
PYTEST = """
import gc, sys
gc.set_threshold(1_000_000)
sys.modules["hypothesis"] = None
import pytest
pytest.main()
gc.freeze()
"""


@pytest.fixture(autouse=True)
def traces_go_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes files, and runs pytest on them. Gives each test's outcome, and the output."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # Others may import anything.

    def run(files, *arguments):
        for name, text in {"pytest.ini": "[pytest]\ntrio_mode = true", **files}.items():
            (tmp_path / name).write_text(textwrap.dedent(text))
        options = "-v", "--assert=plain", *arguments, "-p", "millstream"
        command = [sys.executable, "-c", PYTEST, *options]
        output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
        return re.findall(r"(?m)^\S+::(\w+)\S* ([A-Z]+)", output), output

    return run
