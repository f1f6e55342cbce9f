"""The names for traces."""

from millstream.tracing.traces import Trace, load_trace, trace

__all__ = ["Trace", "load_trace", "trace"]
