"""The names for traces."""

from millstream.tracing.trace import Trace, load_trace, trace

__all__ = ["Trace", "load_trace", "trace"]
