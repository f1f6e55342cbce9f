"""Running an app under uvicorn, or under Hypercorn on trio, until SIGINT or SIGTERM."""

import contextlib
import signal
import socket

import hypercorn.trio
import trio
import uvicorn


def listen(host, port):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    name = f"[{host}]" if ":" in host else host
    print(f"Serving on http://{name}:{listener.getsockname()[1]}", flush=True)
    return listener


def run_uvicorn(app, listener):
    server = uvicorn.Server(uvicorn.Config(app, lifespan="on", access_log=False))
    with contextlib.suppress(KeyboardInterrupt):  # It raises that again once it has shut down.
        server.run([listener])
    if not server.started:
        raise SystemExit(1)


def run_hypercorn(app, listener):
    config = hypercorn.Config()
    config.bind = [f"fd://{listener.detach()}"]

    async def signalled():
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            await anext(signals)

    trio.run(lambda: hypercorn.trio.serve(app, config, shutdown_trigger=signalled))


SERVERS = {"uvicorn": run_uvicorn, "hypercorn": run_hypercorn}
