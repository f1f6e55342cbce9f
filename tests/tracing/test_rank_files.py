"""The processes of a job never replace each other's traces."""

import os
from pathlib import Path

import pytest

import millstream as ms
from millstream.cli import main
from millstream.tracing.formats import rank_files
from millstream.tracing.launcher import Launch, launch
from support.ranks import LAUNCHERS
from support.traces import Script, by_name, eventful


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def become(monkeypatch):
    def become(rank, size=4):
        monkeypatch.setenv("PMI_RANK", str(rank))
        monkeypatch.setenv("PMI_SIZE", str(size))

    return become


def save(name, task="work"):
    script = Script()
    script.task(script.stream("compute"), task, 0, 1)
    [path] = script.trace.save(name)
    return str(path)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", None),
        ("PMI_RANK=2 PMI_SIZE=4", Launch(2, False, "mpi")),
        ("PMIX_RANK=0", Launch(0, False, "mpi")),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1", Launch(0, True, "mpi")),
        ("TORCHELASTIC_RUN_ID=a RANK=5 WORLD_SIZE=8 PMI_RANK=1", Launch(5, False, "torch")),
        ("RANK=1 WORLD_SIZE=2", Launch(1, False, None)),
        ("RANK=1", None),
        ("SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4", Launch(3, False, None)),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", None),
    ],
)
def test_the_launcher_is_told_by_its_variables(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", dict(each.split("=") for each in variables.split()))
    assert launch() == expected


@pytest.mark.parametrize(
    ("given", "own"),
    [
        ("t.json", "t-2.json"),
        ("a.json/T.JSON.GZ", "a.json/T-2.JSON.GZ"),
        ("gpt2.html", "gpt2-2.html"),
        ("rank22.json", "rank22-2.json"),
        ("t-2.json", "t-2.json"),
        ("rank_02/t.json", "rank_02/t.json"),
        ("{rank}/t.json", "{rank}/t.json"),
    ],
)
def test_a_command_adds_the_rank_to_a_name_that_lacks_it(become, given, own):
    become(2)
    assert rank_files.own_name(given) == own
    become(0, size=1)
    assert rank_files.own_name(given) == given


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_run_and_demo_leave_a_file_for_each_process_of_a_job(tmp_path, launcher):
    # The script is the demo, so that one job tries both commands.
    demo = ["demo", "--steps", "2", "--trace", str(tmp_path / "demo.json")]
    Path("script.py").write_text(f"from millstream.cli import main; assert not main({demo!r})")
    run = ["run", "--trace", tmp_path / "t.json.gz", tmp_path / "script.py"]
    job = LAUNCHERS[launcher](2, "-m", "millstream", *run)
    assert job.returncode == 0, job.stderr
    files = sorted(Path().glob("*.json*"))
    assert {str(file): ms.load_trace(file).summary().ranks[0].rank for file in files} == {
        "demo-0.json": 0, "demo-1.json": 1, "t-0.json.gz": 0, "t-1.json.gz": 1
    }  # fmt: skip


@pytest.mark.parametrize("ending", [".json", ".json.gz", ".html"])
def test_a_rank_whose_name_is_taken_adds_its_number_each_time(become, ending):
    Path(f"step-1{ending}").write_text("from before the job")
    for _ in range(2):
        become(1)
        assert save(f"step-1{ending}") == f"step-1{ending}"
        first = Path(f"step-1{ending}").read_bytes()
        become(0)
        with pytest.warns(ms.TraceWarning, match=r"another rank .* step-1-0\..*\{rank\}") as said:
            assert save(f"step-1{ending}") == f"step-1-0{ending}"
        assert said[0].filename == __file__
        assert Path(f"step-1{ending}").read_bytes() == first
    assert len(os.listdir()) == 2


@pytest.mark.parametrize("rank", [0, 3])
def test_a_name_that_no_other_rank_uses_is_kept(become, rank, capsys):
    become(rank)
    assert save("t.json", "old") == save("t.json", "new") == "t.json"
    assert list(by_name(ms.load_trace("t.json"))) == ["new"]
    assert main(["view", "t.json"]) == 0
    assert Path("t.html").read_bytes().lower().startswith(b"<!doctype html>")
    assert sorted(os.listdir()) == ["t.html", "t.json"]


def test_outside_a_job_any_file_is_replaced(become):
    become(3)
    save("t.json", "old")
    become(0, size=1)
    assert list(by_name(ms.load_trace(save("t.json", "new")))) == ["new"]
    assert os.listdir() == ["t.json"]


def test_of_two_ranks_that_find_a_name_free_at_once_only_one_gets_it(become, monkeypatch):
    replace = os.replace

    def replace_after_another_rank(source, target):
        monkeypatch.setattr(os, "replace", replace)
        become(1)
        with pytest.warns(ms.TraceWarning):
            save("t.json", "second")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_after_another_rank)
    become(0)
    save("t.json", "first")
    tasks = {name: list(by_name(ms.load_trace(name))) for name in os.listdir()}
    assert tasks == {"t.json": ["first"], "t-1.json": ["second"]}


def test_processes_that_each_run_the_same_local_ranks_keep_them_all(become):
    become(0)
    eventful().save("{rank}.json")
    become(1)
    with pytest.warns(ms.TraceWarning):
        eventful().save("{rank}.json")
    assert sorted(os.listdir()) == ["0-1.json", "0.json", "1-1.json", "1.json"]
