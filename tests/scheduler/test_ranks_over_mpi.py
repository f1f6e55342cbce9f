"""How a whole MPI job ends. Each of these would hang if it were left to MPI."""

import textwrap

import psutil
import pytest
import trio

from support import eventually
from support.ranks import mpiexec

PRELUDE = """
import os, signal, sys, time
import numpy as np, trio
import millstream as ms
from millstream.scheduler.transports.mpi import job as start, link
from millstream.scheduler.transports.remote import flows, job

job.GRACE = link.GRACE = 0.2
open(os.path.join(sys.argv[1], str(os.getpid())), "w").close()

def run(worker, **options):
    return trio.run(lambda: ms.run_ranks(worker, transport="mpi", **options))

async def meet(comm):
    await comm.barrier()
"""


@pytest.fixture
def job(tmp_path):
    """Runs a program on two ranks, and checks that it ends by itself and leaves no process."""

    def run(program, *options):
        script, processes = tmp_path / "program.py", tmp_path / "processes"
        script.write_text(PRELUDE + textwrap.dedent(program))
        processes.mkdir()
        ended = mpiexec(2, *options, script, processes, timeout=60)
        output = ended.stdout + ended.stderr
        assert "TIMED OUT" not in output, output
        pids = [int(each.name) for each in processes.iterdir()]
        assert len(pids) == 2
        # The launcher may return while the processes that it has killed are still being torn down.
        trio.run(eventually, lambda: not any(map(is_running, pids)))
        return ended.returncode, output

    return run


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_rank_that_is_killed_ends_the_job(job):
    status, output = job("""
        async def worker(comm):
            await comm.barrier()
            if comm.rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            await comm.barrier()

        run(worker)
    """)
    assert status != 0
    assert "signal 9" in output


def test_a_rank_that_raises_ends_the_job_though_its_peer_has_blocked_its_loop(job):
    status, output = job("""
        async def worker(comm):
            await comm.barrier()
            if comm.rank == 0:
                raise KeyError("the cause")
            time.sleep(1000)

        run(worker)
    """)
    assert status != 0
    assert "KeyError: 'the cause'\non rank 0" in output


def test_a_process_that_exits_between_runs_fails_the_next(job):
    status, output = job("""
        try:
            run(meet, size=3)
        except ms.MillstreamError as error:
            print(error)
        if 0 in run(meet):
            sys.exit(0)
        run(meet)
    """)
    assert status != 0
    assert "size=3, but this MPI job has 2" in output
    assert "The process of rank 0 has exited" in output


def test_a_crash_before_mpi_has_started_does_not_hang_the_others_for_ever(job):
    status, output = job("""
        start._LEAST_START_SECONDS = 0
        if os.environ["PMI_RANK"] == "0":
            raise KeyError("the cause")
        run(meet, timeout=0.5)
    """)
    assert status != 0
    assert "the cause" in output
    assert "wait_for_every_process_to_start_mpi" in output


def test_a_crash_ends_peers_that_are_in_mpi_calls_of_their_own(job):
    status, output = job("""
        if 0 in run(meet):
            raise KeyError("the cause")
        from mpi4py import MPI
        MPI.COMM_WORLD.Barrier()
    """)
    assert status != 0
    assert "the cause" in output


def test_an_exit_status_aborts_the_job_if_the_program_has_asked_mpi4py_for_that(job):
    program = """
        if 0 in run(meet):
            raise SystemExit(7)
        from mpi4py import MPI
        MPI.COMM_WORLD.recv(source=0)
    """
    status, _ = job(program, "-m", "mpi4py")
    assert status == 7


def test_a_rank_may_go_on_alone_long_after_its_peer_has_exited(job):
    status, output = job("""
        if 0 in run(meet):
            time.sleep(3 * link.GRACE)
            print("the last word")
    """)
    assert (status, output) == (0, "the last word\n")


def test_memory_that_a_frozen_peer_may_yet_touch_is_fenced_off(job):
    status, output = job("""
        async def worker(comm):
            x = comm.device.wrap(np.ones(1 << 20))
            await comm.barrier()
            if comm.rank == 1:
                # It commits to the transfer, and then stops before it moves any data.
                flows.Route.flow = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
            try:
                await comm.all_reduce(x, out=x).numpy()
            except ms.DeadlockError as error:
                print(error)
            await comm.device.default_stream.upload(np.zeros(1 << 20), out=x).numpy()

        run(worker, timeout=1)
    """)
    assert status != 0
    assert "has waited 1 s for rank 1" in output
    assert "may still be using these bytes" in output
