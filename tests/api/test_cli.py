import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

import millstream as ms
from millstream.cli import main
from support.traces import eventful, kernel, launched, on_host, write_events


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_summary_prints_text_or_json(capsys):
    eventful().save("t.json.gz")
    assert main(["summary", "t.json.gz"]) == 0
    assert "Rank 1 kept the others waiting" in capsys.readouterr().out

    assert main(["summary", "t.json.gz", "--json", "--start", "0.2ms", "--end", "700us"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == ms.load_trace("t.json.gz").crop(200, 700).summary().to_dict()
    rank = printed["ranks"][0]
    assert (rank["rank"], rank["overlap_pct"]) == (0, pytest.approx(100 * 250 / 300))
    assert {"name": "compute", "tasks": 2, "busy_us": 450}.items() <= rank["streams"][1].items()


def test_the_communication_flag_adds_patterns(tmp_path, capsys):
    write_events(tmp_path / "t.json", [kernel("gemm", 0, 10), kernel("swap", 5, 10, stream=8)])
    main(["summary", "t.json", "--json", "--communication", "^swap", "--communication", "other"])
    assert json.loads(capsys.readouterr().out)["ranks"][0]["overlap_pct"] == 50


def test_steps_can_be_named_and_changes_predicted(tmp_path, capsys):
    ranges = [on_host(f"decode {n}", 100 * n, 100, "user_annotation") for n in range(2)]
    kernels = [*launched("a=b", 0, 1, 100), *launched("a=b", 100, 101, 100)]
    write_events(tmp_path / "t.json", ranges + kernels)
    assert main(["summary", "t.json", "--json", "--step", "^decode", "--what-if", "a=b=3"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["duration_us"] == 601
    steps = summary["ranks"][0]["steps"]
    assert [(step["name"], step["busy_us"]) for step in steps] == [
        ("decode 0", 300),
        ("decode 1", 300),
    ]

    assert main(["view", "t.json", "--what-if", "kernel=3"]) == 0
    assert "would take 601.0 us" in (tmp_path / "t.html").read_text(encoding="utf-8")


def test_diff_prints_text_or_json_and_takes_a_file_for_each_rank(tmp_path, capsys):
    eventful().save("old-{rank}.json")
    eventful().what_if({"^matmul$": 0.5}).save("new.json")
    assert main(["diff", "old-*.json", "new.json", "--json"]) == 0
    changes = json.loads(capsys.readouterr().out)
    assert changes["kernels"][0] == {"name": "matmul", "tasks": [1, 1], "total_us": [290, 145]}

    assert main(["diff", "old-*.json", "new.json", "-o", "changes.html"]) == 0
    assert "-145.0 us" in capsys.readouterr().out
    assert "[290.0,145.0]" in (tmp_path / "changes.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("value", ["matmul", "matmul=fast", "0.5"])
def test_what_if_needs_a_pattern_and_a_factor(capsys, value):
    with pytest.raises(SystemExit, match="2"):
        main(["summary", "t.json", "--what-if", value])
    assert "matmul=0.5" in capsys.readouterr().err


def test_json_can_name_a_file_whose_name_is_not_text(tmp_path, capsys):
    path = tmp_path / os.fsdecode(b"\xff.json")
    path.write_text(json.dumps([kernel("é", 0, 1)] * 2)[:-9])
    assert main(["summary", path.name, "--json"]) == 0
    output = capsys.readouterr().out
    assert output.isascii() and json.loads(output)["top_kernels"][0]["name"] == "é"


def test_view_names_the_page_after_the_trace(tmp_path, capsys):
    eventful().save("run.json.gz")
    assert main(["view", "run.json.gz"]) == 0
    assert capsys.readouterr().out == "run.html\n"
    assert "matmul" in (tmp_path / "run.html").read_text(encoding="utf-8")


def test_a_truncated_file_is_a_warning(tmp_path, capsys):
    (tmp_path / "t.json").write_text(json.dumps([kernel("a", 0, 1)] * 2)[:-9])
    assert main(["summary", "t.json", "--json"]) == 0
    output = capsys.readouterr()
    assert output.err.startswith("millstream: warning: t.json: is truncated")
    assert json.loads(output.out)["ranks"][0]["streams"][0]["tasks"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["summary", "absent\x1b\n.json"], r"absent\x1b\n.json: No such file"),
        (["summary", "."], ".: Is a directory"),
        (["summary", "notes.txt"], "notes.txt: is not a trace"),
        (["summary", "t.json.gz", "--max-bytes", "1KiB"], "limit of 1,024 bytes"),
        (["summary", "t.json.gz", "--start", "5s"], "can't crop"),
        (["view", "t.json.gz", "-o", "t.json.gz"], "one of the traces"),
        (["view", "t.json.gz", "-o", "notes.txt/page.html"], "notes.txt/page.html: "),
        (["summary", "t.json.gz", "--what-if", "a=-1"], "must be a number from 0 up"),
        (["summary", "t.json.gz", "--what-if", "MatMul=2"], "nearest names are 'matmul'"),
        (["summary", "t.json.gz", "--step", "("], "not a regular expression"),
        (["diff", "t.json.gz", "absent.json"], "absent.json: No such file"),
        (["diff", "t.json.gz", "t.json.gz", "-o", "changes.json"], "end the name in .html"),
        (["run", "absent.py"], "absent.py: No such file"),
        (["run", "--trace", "t.txt", "notes.txt"], "must end in"),
        (["run", "--trace", "notes.txt/t.json", "notes.txt"], "notes.txt is not a folder"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, capsys, arguments, message):
    eventful().save("t.json.gz")
    (tmp_path / "notes.txt").write_text("raise SystemExit('it ran')")
    assert main(arguments) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("millstream: ") and message in line


def start_script(folder, ending, *arguments):
    (folder / "beside.py").write_text("def work(): pass")
    (folder / "script.py").write_text(
        textwrap.dedent(f"""
            import os, sys, trio, beside
            import millstream as ms

            def stuck(done):
                print("stuck", flush=True)

            async def main():
                async with ms.open_device() as device:
                    stream = device.stream()
                    await stream.submit(beside.work)
                    os.chdir(os.sep)
                    {ending}

            if __name__ == "__main__":
                trio.run(main)
        """)
    )
    command = [sys.executable, "-m", "millstream", "run", "script.py", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_run_passes_arguments_and_the_exit_status_through(tmp_path):
    process = start_script(tmp_path, "print(sys.argv); sys.exit(7)", "--trace", "--", "-h")
    output, _ = process.communicate()
    assert (process.returncode, output) == (7, "['script.py', '--trace', '--', '-h']\n")
    assert [task.name for task in ms.load_trace("trace.json").tasks()] == ["work"]


def test_run_saves_the_trace_of_a_script_that_fails(tmp_path):
    process = start_script(tmp_path, "raise ms.ShapeError('mine')")
    _, errors = process.communicate()
    assert process.returncode == 1
    assert "script.py" in errors.splitlines()[1] and "ShapeError: mine" in errors
    assert len(ms.load_trace("trace.json").tasks()) == 1


@pytest.mark.parametrize(
    ("number", "status", "state"),
    [(signal.SIGINT, 130, "cancelled"), (signal.SIGTERM, -signal.SIGTERM, "running")],
)
def test_run_saves_the_trace_of_a_script_that_is_stopped(tmp_path, number, status, state):
    # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        process = start_script(tmp_path, "await stream.submit(ms.deferred(stuck))")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert process.stdout.readline() == "stuck\n"
    process.send_signal(number)
    _, errors = process.communicate()
    assert process.returncode == status and "Traceback" not in errors
    assert [task.state for task in ms.load_trace("trace.json").tasks()] == ["ok", state]
