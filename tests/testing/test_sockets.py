"""The network in memory does what loopback does: each program here runs on both."""

import asyncio
import contextlib
import errno
import functools
import os
import select
import socket
import ssl
import struct
import tempfile

import anyio
import pytest

from support.exploring import outcomes_of

HERE = "127.0.0.1"
PROGRAMS = []


def giving(expected):
    return lambda program: PROGRAMS.append(pytest.param(program, expected, id=program.__name__))


@contextlib.asynccontextmanager
async def connected(**options):
    """The streams of a connection's client, and those of its server."""
    accepted = asyncio.Queue()
    async with await asyncio.start_server(
        lambda *streams: accepted.put_nowait(streams), HERE, 0, **options
    ) as server:
        client = await asyncio.open_connection(*server.sockets[0].getsockname())
        ends = *client, *await accepted.get()
        try:
            yield ends
        finally:
            for writer in ends[1::2]:
                writer.close()


async def shout(reader, writer):
    writer.write((await reader.readline()).upper())
    writer.close()


async def ask(reader, writer):
    with contextlib.closing(writer):
        writer.writelines([b"hel", b"lo\n"])
        return await reader.read()


async def error_of(awaitable):
    try:
        await awaitable
    except OSError as error:
        return errno.errorcode[error.errno]


@giving(b"HELLO\n")
async def a_server_is_reached_by_name():
    async with await asyncio.start_server(shout, HERE, 0) as server:
        port = server.sockets[0].getsockname()[1]
        return await ask(*await asyncio.open_connection("localhost", port))


@giving((b"HELLO\n", True))
async def a_unix_socket_has_a_path_that_can_be_opened_to_others_and_removed():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        async with await asyncio.start_unix_server(shout, path := f"{folder}/s"):
            os.chmod(path, 0o666)
            answer = await ask(*await asyncio.open_unix_connection(path))
            os.unlink(path)
            with pytest.raises(FileNotFoundError):
                await asyncio.open_unix_connection(path)
        return answer, not os.listdir(folder)


@giving(b"HELLO\n")
async def a_pair_of_sockets_is_connected():
    one, other = [await asyncio.open_connection(sock=each) for each in socket.socketpair()]
    return (await asyncio.gather(shout(*one), ask(*other)))[1]


@giving(b"HELLO\n")
async def sockets_of_the_programs_own_making_serve_and_connect():
    listener = socket.create_server((HERE, 0))
    client = socket.create_connection(listener.getsockname())
    async with await asyncio.start_server(shout, sock=listener):
        return await ask(*await asyncio.open_connection(sock=client))


@giving(b"ping")
async def the_loop_works_bare_sockets():
    loop = asyncio.get_running_loop()
    with socket.create_server((HERE, 0)) as listener, socket.socket() as client:
        listener.setblocking(False)
        client.setblocking(False)
        connecting = loop.sock_connect(client, listener.getsockname())
        (server, _), _ = await asyncio.gather(loop.sock_accept(listener), connecting)
        await loop.sock_sendall(client, b"ping")
    with server:
        data = b""
        while part := await loop.sock_recv(server, 3):
            data += part
        return data


@giving(b"HELLO")
async def anyio_listens_and_connects():
    async def serve():
        async with await listener.listeners[0].accept() as stream:
            await stream.send(b"".join([part async for part in stream]).upper())

    listening = anyio.create_tcp_listener(local_host=HERE)
    async with await listening as listener, anyio.create_task_group() as group:
        group.start_soon(serve)
        port = listener.extra(anyio.abc.SocketAttribute.local_port)
        async with await anyio.connect_tcp(HERE, port) as stream:
            await stream.send(b"hello")
            await stream.send_eof()
            return b"".join([part async for part in stream])


@giving(("EADDRINUSE", "ECONNREFUSED"))
async def a_port_is_in_use_while_its_server_listens_and_refuses_once_it_does_not():
    with socket.create_server((HERE, 0)) as listener, socket.socket() as silent:
        silent.bind((HERE, 0))
        again = asyncio.start_server(shout, *listener.getsockname())
        return await error_of(again), await error_of(asyncio.open_connection(*silent.getsockname()))


@giving((True, True, socket.AF_INET, True))
async def each_end_knows_the_others_address():
    async with connected() as (_, client, _, server):
        sock = client.get_extra_info("socket")
        return (
            client.get_extra_info("peername") == server.get_extra_info("sockname"),
            server.get_extra_info("peername") == sock.getsockname(),
            sock.family,
            bool(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)),
        )


@giving((b"question", b"answer"))
async def a_half_closed_connection_still_carries_the_answer():
    async with connected() as (client_reader, client, server_reader, server):
        client.write(b"question")
        client.write_eof()
        question = await server_reader.read()
        server.write(b"answer")
        server.close()
        return question, await client_reader.read()


@giving((True, 16 << 20))
async def a_writer_waits_for_a_reader_that_is_behind():
    async with connected() as (_, client, reader, server):
        server.transport.pause_reading()
        client.write(bytes(16 << 20))
        draining = asyncio.create_task(client.drain())
        for _ in range(5):
            await asyncio.sleep(0)
        was_held = not draining.done()
        server.transport.resume_reading()
        client.close()
        size = 0
        while part := await reader.read(1 << 20):
            size += len(part)
        await draining
        return was_held, size


@giving(b"")
async def an_abort_with_nothing_unread_is_a_plain_end():
    async with connected() as (reader, _, _, server):
        server.transport.abort()
        return await reader.read()


@giving("ECONNRESET")
async def a_close_without_lingering_resets():
    async with connected() as (reader, _, _, server):
        sock = server.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        server.close()
        return await error_of(reader.read())


@giving("ECONNRESET")
async def a_close_with_bytes_unread_resets():
    async with connected() as (reader, client, _, server):
        server.transport.pause_reading()
        client.write(b"?")
        while not select.select([server.get_extra_info("socket")], [], [], 0)[0]:
            await asyncio.sleep(0.001)
        server.close()
        return await error_of(reader.read())


@giving(True)
async def writing_to_a_peer_that_has_closed_fails_in_the_end():
    async with connected() as (reader, client, _, server):
        server.close()
        await reader.read()
        with pytest.raises(ConnectionError):
            while True:
                client.write(b"?")
                await client.drain()
                await asyncio.sleep(0.001)
        with contextlib.suppress(ConnectionError):
            await client.wait_closed()
        return client.is_closing()


@giving("ECONNRESET")
async def a_connection_that_is_never_accepted_is_reset_as_its_listener_closes():
    with socket.create_server((HERE, 0)) as listener:
        reader, writer = await asyncio.open_connection(*listener.getsockname())
    with contextlib.closing(writer):
        return await error_of(reader.read())


@giving(b"made, abcdefg, eof, lost")
async def a_buffered_protocol_hears_of_everything_in_order():
    log, lost = bytearray(), asyncio.Event()

    class Receiver(asyncio.BufferedProtocol):
        buffer = bytearray(3)

        def connection_made(self, transport):
            log.extend(b"made, ")

        def get_buffer(self, hint):
            return self.buffer

        def buffer_updated(self, size):
            log.extend(self.buffer[:size])

        def eof_received(self):
            log.extend(b", eof")

        def connection_lost(self, error):
            log.extend(b", lost")
            lost.set()

    loop = asyncio.get_running_loop()
    async with await loop.create_server(Receiver, HERE, 0) as server:
        name = server.sockets[0].getsockname()
        transport, _ = await loop.create_connection(asyncio.Protocol, *name)
        transport.write(b"abcdefg")
        transport.close()
        await lost.wait()
    return bytes(log)


@giving(b"contents")
async def a_file_is_sent():
    async with connected() as (_, client, reader, _):
        with tempfile.TemporaryFile() as file:
            file.write(b"contents")
            file.seek(0)
            await asyncio.get_running_loop().sendfile(client.transport, file)
        return await reader.readexactly(8)


@giving(b"HELLO\n")
async def tls_works():
    serving, trusting = tls_contexts()
    async with await asyncio.start_server(shout, HERE, 0, ssl=serving) as server:
        reader, writer = await asyncio.open_connection(
            *server.sockets[0].getsockname(), ssl=trusting
        )
        answer = await ask(reader, writer)
        await writer.wait_closed()
        return answer


@functools.cache
def tls_contexts():
    authority = pytest.importorskip("trustme").CA()
    serving, trusting = map(ssl.SSLContext, (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT))
    authority.issue_cert(HERE).configure_cert(serving)
    authority.configure_trust(trusting)
    return serving, trusting


@pytest.mark.parametrize(("program", "expected"), PROGRAMS)
def test_as_on_loopback(program, expected):
    assert asyncio.run(program()) == expected
    assert outcomes_of(program, loop="asyncio", runs=12)[1] == {expected}
