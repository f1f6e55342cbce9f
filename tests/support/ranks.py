"""Runs one test on every transport.

Starting MPI is slow, so all the tests of a file share one job for each number of ranks. This module
is that job's program, too.
"""

import functools
import inspect
import json
import os
import runpy
import subprocess
import sys
import sysconfig
import tempfile
import threading
import traceback
from pathlib import Path

import pytest

import millstream as ms
from support.settings import HAS_TORCH, LOOPS

MPIEXEC = Path(sysconfig.get_path("scripts")) / "mpiexec"
TIMEOUT = 30  # The seconds after which a collective that should be brief fails its test.


def mpiexec(size, *arguments, timeout=100):
    """Run Python as an MPI job that keeps to the loopback interface."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    command = [MPIEXEC, "-iface", loopback, "-n", str(size), sys.executable, *arguments]
    environment = os.environ | {
        "UCX_NET_DEVICES": loopback,
        "FI_TCP_IFACE": loopback,
        "FI_SOCKETS_IFACE": loopback,
        "MPIEXEC_TIMEOUT": str(timeout),
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    return subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


class Ranks:
    """Calling it is `ms.run_ranks`, on the transport and with the size under test."""

    def __init__(self, transport, size, device="cpu"):
        self.transport, self.size, self.device = transport, size, device

    async def __call__(self, worker, **options):
        options = {"timeout": TIMEOUT, "device": self.device} | options
        return await ms.run_ranks(worker, size=self.size, transport=self.transport, **options)


# For ranks in this process: the loop, and the kind of device.
_SETTINGS = {
    "trio": ("trio", "cpu"),
    "asyncio": ("asyncio", "cpu"),
    "sim": ("trio", "sim"),
    "torch": ("trio", "torch:cpu"),
}


def on_each_transport(test=None, *, sizes=(2, 3)):
    """Run `async def test(run)` with its ranks in this process, and as an MPI job."""
    if test is None:
        return functools.partial(on_each_transport, sizes=sizes)

    def run(setting, size):
        if setting == "mpi":
            outcomes = _job(inspect.getfile(test), size)
            failures = [each.get(test.__name__, each["job"]) for each in outcomes]
            assert not any(failures), "\n".join(failures)
        else:
            loop, device = _SETTINGS[setting]
            _run_here(test, Ranks("local", size, device), loop)

    run.scenario = test, sizes
    run.__name__, run.__doc__ = test.__name__, test.__doc__
    cases = [("trio", sizes[-1]), *((each, sizes[0]) for each in ("asyncio", "sim", "torch"))]
    cases += [("mpi", size) for size in sizes]
    lacking = {"torch": not HAS_TORCH, "mpi": not MPIEXEC.exists()}  # In the run without the GIL.
    skip = pytest.mark.skip(reason="PyTorch or MPI is not installed.")
    cases = [pytest.param(*case, marks=[skip] if lacking.get(case[0]) else []) for case in cases]
    return pytest.mark.parametrize(("setting", "size"), cases)(run)


def _run_here(test, ranks, loop):
    before = set(threading.enumerate())
    LOOPS[loop](functools.partial(test, ranks))
    assert not set(threading.enumerate()) - before


@functools.cache
def _job(path, size):
    """For each rank, each test's traceback, or "" if it passed."""
    with tempfile.TemporaryDirectory() as folder:
        job = mpiexec(size, "-W", "error", "-m", "support.ranks", path, str(size), folder)
        never_ran = {"job": f"The job ended with {job.returncode}:\n{job.stdout}{job.stderr}"}
        outcomes = [never_ran | json.loads(each.read_text()) for each in Path(folder).iterdir()]
    clean = job.returncode == 0 and len(outcomes) == size
    return outcomes if clean else [*outcomes, never_ran]


def _main(path, size, folder):
    outcomes = {}
    for name, value in runpy.run_path(path).items():
        test, sizes = getattr(value, "scenario", (None, ()))
        if size in sizes:
            try:
                _run_here(test, Ranks("mpi", size), "trio" if size == 2 else "asyncio")
                outcomes[name] = ""
            except BaseException:
                outcomes[name] = traceback.format_exc()
    (Path(folder) / str(os.getpid())).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
