import tempfile

import pytest


@pytest.fixture(autouse=True)
def traces_go_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
