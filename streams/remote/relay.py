"""A worker's log records and warnings, which are issued in its parent."""

import contextlib
import io
import logging
import os
import pickle
import warnings
from collections.abc import Iterator
from typing import Any, TypeAlias

from millstream.streams.remote.channel import Channel, Frame, Tag
from millstream.streams.remote.pickles import Pickler
from millstream.streams.remote.settings import all_loggers

_Loose: TypeAlias = tuple[bytes, str]
"""A value's pickle, and the text that takes its place if that can't be made or loaded."""

_SCALARS = (bool, float, int, str, type(None))


class Relay(logging.Handler):
    """In a worker."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._show_warning = warnings.showwarning

    def install(self) -> None:
        logging.root.addHandler(self)
        warnings.showwarning = self._warn
        os.register_at_fork(after_in_child=self._remove)

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """For modules that the parent has too, so that their handlers are not needed here."""
        before = {handler for logger in all_loggers() for handler in logger.handlers}
        yield
        for logger in all_loggers():
            for handler in set(logger.handlers) - before:
                logger.removeHandler(handler)
            if not logger.propagate:
                logger.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # That fills in `exc_text`.
            fields = {**vars(record), "msg": record.getMessage(), "args": None}
            fields["exc_info"] = record.exc_info[1] if record.exc_info else None
            del fields["message"]
            self._send(
                Tag.LOG,
                {
                    name: each if type(each) in _SCALARS else _loosen(each)
                    for name, each in fields.items()
                },
            )
        except Exception:
            self.handleError(record)

    def _warn(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: object = None,
        line: str | None = None,
    ) -> None:
        built_in = next(each for each in category.__mro__ if each.__module__ == "builtins")
        self._send(Tag.WARNING, (_loosen(message), built_in, filename, lineno))

    def _send(self, tag: Tag, value: object) -> None:
        with contextlib.suppress(ConnectionError):  # With the parent gone, so soon is this process.
            self._channel.send_aside(tag, pickle.dumps(value))

    def _remove(self) -> None:
        for logger in all_loggers():
            logger.removeHandler(self)
        warnings.showwarning = self._show_warning


def _loosen(value: object) -> _Loose:
    try:
        Pickler(file := io.BytesIO()).dump_reply(value)
        return file.getvalue(), str(value)
    except Exception:
        return b"", str(value)


def issue(frame: Frame) -> None:
    """In the parent. The worker has applied the parent's levels and filters already."""
    if frame.tag == Tag.WARNING:
        loose, built_in, filename, lineno = frame.load()
        warning = _restore(loose)
        warning = warning if isinstance(warning, Warning) else built_in(warning)
        warnings.showwarning(warning, type(warning), filename, lineno)
        return
    fields = {
        name: _restore(each) if type(each) is tuple else each for name, each in frame.load().items()
    }
    error = fields["exc_info"]
    fields["exc_info"] = (type(error), error, None) if isinstance(error, BaseException) else None
    logging.getLogger(fields["name"]).handle(logging.makeLogRecord(fields))


def _restore(loose: _Loose) -> Any:
    try:
        return pickle.loads(loose[0])
    except Exception:
        return loose[1]
