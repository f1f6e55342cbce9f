"""Serves sentence embeddings over HTTP: POST {"texts": ["..."]} to /embed."""

import argparse
import os

from embeddings.app import Settings, create_app
from embeddings.checkpoint import Unavailable, fetch
from embeddings.servers import SERVERS, listen


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main():
    defaults = Settings()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--server", choices=SERVERS, default="uvicorn", help="hypercorn runs on trio")
    add("--host", default="127.0.0.1", help="the address to listen on")
    add("--port", type=int, default=8000, help="0 picks a free one")
    add("--model", default=defaults.model, help="a name on Hugging Face, or a folder")
    add("--lanes", type=positive, default=defaults.lanes, help="batches that run at once")
    add("--processes", action="store_true", help="hold the model in a process for each lane")
    add("--timeout", type=positive, default=60, help="seconds for a request, before 504")
    add("--max-pending", type=positive, default=defaults.max_pending, help="texts, before 503")
    add("--no-timeline", action="store_true", help="record no trace for /timeline")
    options = parser.parse_args()

    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The cores are the model's.
    try:
        folder = fetch(options.model)
        listener = listen(options.host, options.port)
    except Unavailable as error:
        parser.error(str(error))
    except (OSError, OverflowError) as error:
        parser.error(f"can't listen on {options.host}:{options.port}: {error}")
    settings = Settings(
        model=str(folder),
        lanes=options.lanes,
        processes=options.processes,
        timeout=options.timeout,
        max_pending=options.max_pending,
        timeline=not options.no_timeline,
    )
    SERVERS[options.server](create_app(settings), listener)


if __name__ == "__main__":
    main()
