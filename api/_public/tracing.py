"""The names for traces."""

from millstream.streams.trace import trace
from millstream.tracing.trace import Trace, load_trace

__all__ = ["Trace", "load_trace", "trace"]
