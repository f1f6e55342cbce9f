from millstream.base.sites cimport caller
from millstream.streams.arguments cimport Arguments
from millstream.streams.context cimport BaseStream
from millstream.streams.functions cimport FunctionWork, is_async

cpdef submit_at(BaseStream stream, work, tuple args, dict kwargs, site)
