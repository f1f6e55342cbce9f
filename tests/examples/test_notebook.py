import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

NOTEBOOK = Path(__file__).parents[2] / "examples" / "notebook.ipynb"


def test_the_notebook_runs_in_a_real_kernel(tmp_path):
    copy = Path(shutil.copy(NOTEBOOK, tmp_path))
    execute = "from nbclient.cli import main; main()"
    folders = {"JUPYTER_DATA_DIR": str(tmp_path), "IPYTHONDIR": str(tmp_path)}
    run = subprocess.run(
        [sys.executable, "-c", execute, "--inplace", copy],
        cwd=tmp_path,
        env=os.environ | folders,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr

    cells = json.loads(copy.read_text(encoding="utf-8"))["cells"]
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    printed = "".join(line for output in outputs for line in output.get("text", ()))
    assert [line.partition(" index")[0] for line in printed.splitlines()] == [
        "rows sum to one: True",
        "IndexError:",
        "unfinished: 0",
    ]
    assert any("text/html" in output.get("data", ()) for output in outputs)
