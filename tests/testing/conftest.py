import re
import subprocess
import sys
import tempfile
import textwrap

import pytest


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
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-v",
            "--assert=plain",
            *arguments,
            "-p",
            "millstream",
        ]
        output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
        return re.findall(r"(?m)^\S+::(\w+)\S* ([A-Z]+)", output), output

    return run
