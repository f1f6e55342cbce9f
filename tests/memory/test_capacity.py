import pytest

from millstream.memory.capacity import control_group_limits


@pytest.mark.parametrize(
    ("line", "mount", "name"),
    [
        ("0::/job/step", "sys/fs/cgroup", "memory.max"),
        ("7:cpu,memory:/job/step", "sys/fs/cgroup/memory", "memory.limit_in_bytes"),
    ],
)
def test_the_limits_of_a_nested_control_group_are_all_found(tmp_path, line, mount, name):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"3:pids:/other\n{line}\n")
    files = [tmp_path / mount / group / name for group in ("job/step", "job", "", "other")]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    assert control_group_limits(tmp_path) == files[:3]
