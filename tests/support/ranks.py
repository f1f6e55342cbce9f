"""Runs one test on every transport.

Starting a job is slow, so all the tests of a folder share one for each launcher and size.
This module is that job's program, too.
"""

import contextlib
import fcntl
import functools
import inspect
import json
import os
import runpy
import socket
import subprocess
import sys
import sysconfig
import threading
import traceback
import zlib
from pathlib import Path
from unittest import mock

import pytest

import millstream as ms
from support.settings import HAS_TORCH, LOOPS

MPIEXEC = Path(sysconfig.get_path("scripts")) / "mpiexec"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
TIMEOUT = 30  # The seconds after which a collective that should be brief fails its test.


def _launch(command, timeout, **variables):
    interfaces = ["UCX_NET_DEVICES", "FI_TCP_IFACE", "FI_SOCKETS_IFACE", "GLOO_SOCKET_IFNAME"]
    environment = os.environ | dict.fromkeys(interfaces, LOOPBACK) | variables
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    )
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as launcher:
        try:
            out, err = launcher.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            launcher.terminate()  # Unlike a kill, this lets it end its processes.
            out, err = launcher.communicate()
            err += "\nTIMED OUT"
    return subprocess.CompletedProcess(command, launcher.returncode, out, err)


def mpiexec(size, *arguments, timeout=100):
    """Run Python as an MPI job that keeps to the loopback interface."""
    command = [MPIEXEC, "-iface", LOOPBACK, "-n", str(size), sys.executable, *arguments]
    return _launch(command, timeout)


def torchrun(size, *arguments, timeout=100):
    """The same under PyTorch's launcher."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
    command += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    command += ["--no-python", sys.executable, *arguments]
    return _launch(command, timeout, OMP_NUM_THREADS="1")


LAUNCHERS = {"mpi": mpiexec, "torch": torchrun}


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
# For a job: the transport. "nccl" takes a GPU's path, with Gloo in the place of NCCL.
_JOBS = {"mpi": "mpi", "torchrun": "torch", "nccl": "torch"}


def on_each_transport(test=None, *, sizes=(2, 3)):
    """Run `async def test(run)` with its ranks in this process, and as a job of each launcher.

    Unless it names one size, it also takes a GPU's path, and runs on enough ranks for them to pass
    on each other's messages.
    """
    if test is None:
        return functools.partial(on_each_transport, sizes=sizes)
    cases = [("trio", sizes[-1]), *((each, sizes[0]) for each in ("asyncio", "sim", "torch"))]
    cases += [(job, size) for job in ("mpi", "torchrun") for size in sizes]
    if len(sizes) > 1:
        cases += [("mpi", 5), ("nccl", 2)]
    return in_settings(*cases)(test)


def in_settings(*cases):
    """Run `async def test(run)` in each setting, with its number of ranks."""

    def decorate(test):
        def run(setting, size, tmp_path_factory):
            if setting in _JOBS:
                scratch = tmp_path_factory.getbasetemp()
                scratch = scratch.parent if "PYTEST_XDIST_WORKER" in os.environ else scratch
                outcomes = _job(Path(inspect.getfile(test)).parent, _JOBS[setting], size, scratch)
                key = f"{test.__name__}[{setting}]"
                failures = [each.get(key, each["job"]) for each in outcomes]
                assert not any(failures), "\n".join(failures)
            else:
                loop, device = _SETTINGS[setting]
                _run_here(test, Ranks("local", size, device), loop)

        run.scenario = test, cases
        run.__name__, run.__doc__ = test.__name__, test.__doc__
        params = [pytest.param(*case, marks=_marks(*case)) for case in cases]
        return pytest.mark.parametrize(("setting", "size"), params)(run)

    return decorate


def _marks(setting, size):
    needs_torch = setting in ("torch", "torchrun", "nccl")
    if (needs_torch and not HAS_TORCH) or (setting == "mpi" and not MPIEXEC.exists()):
        return [pytest.mark.skip(reason="PyTorch or MPI is not installed.")]  # As without the GIL.
    return []


def _run_here(test, ranks, loop):
    before = set(threading.enumerate())
    LOOPS[loop](functools.partial(test, ranks))
    assert not set(threading.enumerate()) - before


@functools.cache
def _job(tests, transport, size, scratch):
    """For each rank, each test's traceback, or "" if it passed. pytest's workers share it."""
    folder = scratch / f"{transport}-{size}-{zlib.crc32(bytes(tests))}"
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "job").exists():
            program = "-W", "error", "-m", "support.ranks", tests, transport, str(size), folder
            job = LAUNCHERS[transport](size, *program)
            (folder / "job").write_text(json.dumps([job.returncode, job.stdout + job.stderr]))
    status, output = json.loads((folder / "job").read_text())
    never_ran = {"job": f"The job ended with {status}:\n{output}"}
    outcomes = [never_ran | json.loads(each.read_text()) for each in folder.glob("*.json")]
    return outcomes if status == 0 and len(outcomes) == size else [*outcomes, never_ran]


@contextlib.contextmanager
def _gloo_for_nccl():
    from torch.distributed import ProcessGroupGloo

    from millstream.scheduler.transports.pytorch import nccl

    def open_group(store, seat, size, timeout):
        return ProcessGroupGloo(store, seat, size)

    with mock.patch.multiple(nccl, serves=lambda device: True, open_group=open_group):
        yield


def _scenarios(tests, transport, size):
    for path in sorted(tests.glob("test_*.py")):
        if "support.ranks" in path.read_text():
            for value in runpy.run_path(str(path)).values():
                test, cases = getattr(value, "scenario", (None, ()))
                ours = [each for each, ranks in cases if ranks == size and each in _JOBS]
                yield from ((test, each) for each in ours if _JOBS[each] == transport)


def _main(tests, transport, size, folder):
    outcomes = {}
    for test, setting in _scenarios(tests, transport, size):
        key, on_device = f"{test.__name__}[{setting}]", setting == "nccl"
        ranks = Ranks(transport, size, "torch:cpu" if on_device else "cpu")
        try:
            with _gloo_for_nccl() if on_device else contextlib.nullcontext():
                _run_here(test, ranks, "trio" if size == 2 else "asyncio")
            outcomes[key] = ""
        except BaseException:
            outcomes[key] = traceback.format_exc()
    (folder / f"{os.getpid()}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    _main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
