"""What a schedule decides on the network in memory, and what that network keeps out."""

import asyncio
import contextlib
import multiprocessing
import os
import socket
import socketserver
import tempfile
import urllib.request
from unittest import mock

import psutil
import pytest

import millstream as ms
from millstream.testing import explore, replay
from support.exploring import every_outcome, failure_of, outcomes_of

HERE = "127.0.0.1"


@contextlib.asynccontextmanager
async def client_of(handler):
    async with await asyncio.start_server(handler, HERE, 0) as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        with contextlib.closing(writer):
            yield reader, writer


def saying(*writes):
    def handler(reader, writer):
        for each in writes:
            writer.write(each)
        writer.close()

    return handler


async def echo(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while data := await reader.read(100):
            writer.write(data)


@contextlib.contextmanager
def no_real_calls():
    """Making a real socket, or asking a real name server, fails the test instead."""
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((socket.socket, "__init__"), (socket._socket, "getaddrinfo")):
            patch.setattr(owner, name, lambda *args, **kwargs: pytest.fail("A call was real."))
        yield


def run_once(program):
    return ms.testing.simulate(program, loop="asyncio").result


def test_writes_are_split_and_joined_in_every_way():
    async def program():
        one, other = socket.socketpair()
        with one, other:
            other.setblocking(False)
            one.send(b"ab")
            one.send(b"c")
            parts = []
            while sum(map(len, parts)) < 3:
                parts.append(await asyncio.get_running_loop().sock_recv(other, 9))
            return b"|".join(parts)

    assert every_outcome(program, loop="asyncio") == {b"abc", b"a|bc", b"ab|c", b"a|b|c"}


async def takes_one_read_for_a_message():
    async with client_of(saying("déjà vu".encode())) as (reader, _):
        (await reader.read(100)).decode()


def test_a_character_that_is_cut_in_two_is_found_and_replays():
    failure = failure_of(takes_one_read_for_a_message, loop="asyncio")
    assert "of 9 bytes arrive at the client of connection 1 to port 49152" in str(failure)
    with pytest.raises(UnicodeDecodeError):
        replay(takes_one_read_for_a_message, failure.schedule)


def test_one_connection_may_overtake_another():
    async def program():
        async def hear(word):
            async with client_of(saying(word)) as (reader, _):
                heard.append(await reader.read())

        heard = []
        await asyncio.gather(hear(b"a"), hear(b"b"))
        return b"".join(heard)

    assert outcomes_of(program, loop="asyncio", runs=20)[1] == {b"ab", b"ba"}


@pytest.mark.parametrize(("seconds", "outcomes"), [(0.01, {True, False}), (0.5, {True})])
def test_only_a_short_timeout_can_beat_an_answer(seconds, outcomes):
    async def program():
        async def tick():
            while True:
                await asyncio.sleep(0.02)

        ticking = asyncio.create_task(tick())  # The clock always has somewhere to go.
        async with client_of(echo) as (reader, writer):
            writer.write(b"hello")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(reader.readexactly(5), seconds)
                return ticking.cancel()
        return False

    assert outcomes_of(program, loop="asyncio", runs=30)[1] == outcomes


def test_peers_that_wait_for_each_other_are_a_deadlock():
    async def program():
        async with client_of(echo) as (reader, _):
            await reader.readline()

    cause = failure_of(program, loop="asyncio").__cause__
    assert isinstance(cause, ms.DeadlockError) and "reader.readline()" in str(cause)


def test_a_reset_may_be_handled_or_passed_on():
    async def program():
        async with client_of(echo) as (reader, writer):
            writer.write(b"ab")
            try:
                return await reader.readexactly(2)
            except ConnectionResetError:
                resets.append(True)
                raise

    resets = []
    assert outcomes_of(program, loop="asyncio", faults=["disconnect"], runs=20)[1] == {b"ab"}
    assert resets


def test_a_half_close_that_fails_of_a_reset_may_be_passed_on():
    async def program():
        async with client_of(echo) as (_, writer):
            writer.transport.pause_reading()
            await asyncio.sleep(1)
            writer.write_eof()
            return "ended"

    assert outcomes_of(program, loop="asyncio", faults=["disconnect"], runs=10)[1] == {"ended"}


def test_a_reset_that_strands_a_waiter_is_found():
    async def program():
        async def receive():
            with contextlib.suppress(ConnectionError):
                answer.set_result(await reader.read())

        answer = asyncio.get_running_loop().create_future()
        async with client_of(saying(b"a")) as (reader, _):
            await asyncio.gather(receive(), answer)

    explore(program, loop="asyncio", runs=10)
    failure = failure_of(program, loop="asyncio", faults=["disconnect"])
    assert isinstance(failure.__cause__, ms.DeadlockError) and "reset connection 1" in str(failure)


def test_a_server_is_reached_only_at_its_own_addresses():
    async def program():
        async def reaches(host, port):
            with contextlib.suppress(ConnectionRefusedError):
                (await asyncio.open_connection(host, port))[1].close()
                return True
            return False

        everywhere = await asyncio.start_server(echo, None, 80)
        await asyncio.start_server(echo, "database.test", 5432)
        assert [each.family for each in everywhere.sockets] == [socket.AF_INET, socket.AF_INET6]
        names = [("localhost", 80), ("::1", 80), ("database.test", 5432)]
        others = [("database.test", 80), ("localhost", 5432), ("other.test", 5432)]
        return [await reaches(*each) for each in names + others]

    with no_real_calls():
        assert run_once(program) == [True] * 3 + [False] * 3


def test_a_real_server_refuses_the_loop_and_its_threads_alike():
    async def program():
        with pytest.raises(ConnectionRefusedError):
            await asyncio.open_connection(*name)
        with pytest.raises(ConnectionRefusedError):
            await asyncio.to_thread(socket.create_connection, name)

    with socket.create_server((HERE, 0)) as listener:
        name = listener.getsockname()
        with no_real_calls():
            run_once(program)
        socket.create_connection(name).close()  # After the run, sockets are real again.


def test_a_blocking_client_on_a_thread_reaches_the_programs_server():
    async def program():
        async def serve(reader, writer):
            await reader.readuntil(b"\r\n\r\n")
            saying(b"HTTP/1.0 200 OK\r\n\r\n", b"hello")(reader, writer)

        def fetch():
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"http://{HERE}:{port}", timeout=5) as response:
                return response.read()

        async with await asyncio.start_server(serve, HERE, 0) as server:
            port = server.sockets[0].getsockname()[1]
            return await asyncio.to_thread(fetch)

    with no_real_calls():
        assert outcomes_of(program, loop="asyncio", runs=5)[1] == {b"hello"}


def test_what_a_run_leaves_open_is_closed():
    async def program():
        server = await asyncio.start_server(lambda *streams: kept.append(streams), HERE, 0)
        kept.append(await asyncio.open_connection(*server.sockets[0].getsockname()))

    kept = []
    run_once(program)
    before = psutil.Process().num_fds()
    explore(program, loop="asyncio", runs=3)
    assert psutil.Process().num_fds() <= before


def test_a_real_unix_socket_keeps_its_file_when_the_program_serves_at_its_path():
    async def program():
        async with await asyncio.start_unix_server(echo, path):
            pass

    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as real:
        real.bind(path := f"{folder}/s")
        run_once(program)
        assert os.path.exists(path)


def test_a_socket_from_before_the_run_is_refused():
    async def program():
        await asyncio.start_server(echo, sock=real)

    with socket.socket() as real, pytest.raises(ms.UsageError, match="got a real socket"):
        run_once(program)


def test_a_socket_that_blocks_the_loop_for_ever_is_a_deadlock():
    async def program():
        one, other = socket.socketpair()
        one.send(b"a")
        assert other.recv(1) == b"a"
        served.append(True)
        other.recv(1)

    served = []
    assert isinstance(failure_of(program, loop="asyncio").__cause__, ms.DeadlockError)
    assert served


def test_multiprocessing_reaches_its_own_processes():
    async def program():
        with multiprocessing.get_context("spawn").Manager() as manager:
            return len(manager.list("abc"))

    assert run_once(program) == 3


def test_a_server_that_selects_on_a_thread_is_refused():
    async def program():
        with socketserver.TCPServer((HERE, 0), socketserver.BaseRequestHandler) as server:
            await asyncio.to_thread(server.serve_forever)

    with pytest.raises(ms.UsageError, match="can't wait in a selector"):
        run_once(program)


def test_a_tests_own_patch_answers_and_leaves_none_of_ours_to_pile_up(monkeypatch):
    real = socket.getaddrinfo

    async def resolves():
        return socket.getaddrinfo("localhost", 80)

    async def patches():
        patch.setattr(socket, "getaddrinfo", None)

    for _ in range(2):
        with monkeypatch.context() as patch:
            run_once(patches)
    run_once(resolves)
    assert socket.getaddrinfo is real
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args: "faked")
    assert run_once(resolves) == "faked"


def test_a_mock_that_ends_within_a_run_is_not_put_back():
    async def program():
        with mock.patch("os.remove"):
            async with await asyncio.start_server(print, "127.0.0.1", 0):
                pass

    before = os.remove
    ms.testing.simulate(program, loop="asyncio")
    assert os.remove is before
