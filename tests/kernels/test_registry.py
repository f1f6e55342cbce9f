import sys

import pytest

import millstream as ms


@pytest.fixture
def libraries(tmp_path, monkeypatch):
    """Two installed kernel libraries, of which one is broken."""
    (tmp_path / "fine_kernels.py").write_text(
        "import millstream as ms\n\n@ms.kernel\ndef triple(x):\n    return 3 * x\n"
    )
    (tmp_path / "broken_kernels.py").write_text("import a_dependency_that_is_missing\n")
    metadata = tmp_path / "kernels-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: kernels\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[millstream.kernels]\nfine = fine_kernels\nbroken = broken_kernels\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("fine_kernels", None)


def test_kernels_are_found_by_name_and_built_in_ones_cannot_be_shadowed():
    mine, impostor = ms.kernel(abs, name="mine"), ms.kernel(abs, name="add")
    assert ms.find_kernel("mine") is mine
    assert ms.find_kernel("add") is ms.ops.add is not impostor
    with pytest.raises(ms.KernelError, match="Did you mean 'matmul'"):
        ms.find_kernel("matmull")


async def test_a_library_plugs_in_by_entry_point(libraries):
    async with ms.open_device():
        assert await ms.find_kernel("fine:triple")(2).numpy() == 6


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent:triple", "found: broken, fine"),
        ("broken:triple", "failed to load.*a_dependency_that_is_missing"),
        ("fine:double", "no kernel named 'double' in the library 'fine'"),
    ],
)
def test_a_missing_or_broken_library_is_named(libraries, name, message):
    with pytest.raises(ms.KernelError, match=message):
        ms.find_kernel(name)
