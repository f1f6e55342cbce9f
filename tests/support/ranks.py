"""Runs one test on every transport.

Starting a job is slow, so all the tests of a file share one for each launcher and number of ranks.
This module is that job's program, too.
"""

import functools
import inspect
import json
import os
import runpy
import socket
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
        cases += [("mpi", 6), ("nccl", 3)]
    return in_settings(*cases)(test)


def in_settings(*cases):
    """Run `async def test(run)` in each setting, with its number of ranks."""

    def decorate(test):
        def run(setting, size):
            if setting in _JOBS:
                outcomes = _job(inspect.getfile(test), setting, size)
                failures = [each.get(test.__name__, each["job"]) for each in outcomes]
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
def _job(path, setting, size):
    """For each rank, each test's traceback, or "" if it passed."""
    with tempfile.TemporaryDirectory() as folder:
        program = "-W", "error", "-m", "support.ranks", path, setting, str(size), folder
        job = LAUNCHERS[_JOBS[setting]](size, *program)
        never_ran = {"job": f"The job ended with {job.returncode}:\n{job.stdout}{job.stderr}"}
        outcomes = [never_ran | json.loads(each.read_text()) for each in Path(folder).iterdir()]
    clean = job.returncode == 0 and len(outcomes) == size
    return outcomes if clean else [*outcomes, never_ran]


def _gloo_for_nccl():
    from torch.distributed import ProcessGroupGloo

    from millstream.scheduler.transports.pytorch import nccl

    nccl.serves = lambda device: device == "torch:cpu"
    nccl.open_group = lambda store, seat, size, timeout: ProcessGroupGloo(store, seat, size)


def _main(path, setting, size, folder):
    outcomes, ranks = {}, Ranks(_JOBS[setting], size)
    if setting == "nccl":
        _gloo_for_nccl()
        ranks.device = "torch:cpu"
    for name, value in runpy.run_path(path).items():
        test, cases = getattr(value, "scenario", (None, ()))
        if (setting, size) in cases:
            try:
                _run_here(test, ranks, "trio" if size == 2 else "asyncio")
                outcomes[name] = ""
            except BaseException:
                outcomes[name] = traceback.format_exc()
    (Path(folder) / str(os.getpid())).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    _main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])
