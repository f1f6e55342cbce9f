"""What a kernel's name says about it."""

import re
from collections.abc import Sequence

from millstream.tracing.model.timeline import Category
from millstream.tracing.text import printable, shortened

_COMMUNICATION = re.compile(
    r"""
    ^(nccl|rccl|msccl|hccl|hcom) | ::(nccl|rccl|msccl)\w*kernel | nvshmem | rocshmem
    # The all-reduces of symmetric memory and of serving stacks.
    | multimem_(all|reduce|one_shot|broadcast) | (one|two)_?shot_?(all_?reduce|all_?gather)
    | cross_device_reduce | allreduce_fusion_kernel | quickreduce::
    # All of DeepEP, but for the kernel that works out the layout and for its copy of CUB.
    | \b(deep_ep|dpsk::ep|hybrid_ep)::(?!(\w+::)*(get_dispatch_layout|cub(_\w+)?::))
    """,
    re.IGNORECASE | re.VERBOSE,
)
_LIKE_COMMUNICATION = re.compile(
    r"(?i)(?<![a-z])(all_?reduce|all_?gather|reduce_?scatter|all_?(to|2)_?all|send_?recv)"
    r"|(?-i:All(Reduce|Gather|To[Aa]ll)|ReduceScatter|SendRecv)"
)
_COPY = re.compile(r"(?i)mem(cpy|set)|Copy(Device|Host|Buffer)|Fill(Buffer|Memory)|dma")

# Some accelerators record a stream's waits and events among its kernels, as in `event_wait`,
# `StreamWaitEvent` or `NOTIFY_RECORD`. These match a whole name without its separators.
_SIGNAL = "(event|stream|notify|device|context|queue|semaphore|value)"
_MARKERS = {
    Category.WAIT: re.compile(
        rf"(?i)wait{_SIGNAL}?|[a-z]{{0,5}}{_SIGNAL}{{1,2}}(wait|sync|synchronize){_SIGNAL}?"
    ),
    Category.ANNOTATION: re.compile(rf"(?i)record{_SIGNAL}|[a-z]{{0,5}}{_SIGNAL}record{_SIGNAL}?"),
}

_XLA_OPS = {
    Category.COLLECTIVE: re.compile(
        r"%?((ragged-)?all-(reduce|gather|to-all)|reduce-scatter|collective-|(send|recv)\b)"
    ),
    Category.COPY: re.compile(
        r"%?(copy|(dynamic-)?(update-)?slice-(start|done)|infeed|outfeed|host )\b"
    ),
    # These only enclose other ops.
    Category.ANNOTATION: re.compile(r"%?(while|conditional|call)\b"),
}

_NOISE = re.compile(r"^void |\(anonymous namespace\)::|<unnamed>::")
_BRACKETS = re.compile(r"([<>()])")


def is_communication(name: str) -> bool:
    return bool(_COMMUNICATION.search(function_name(name)))


def looks_like_communication(name: str) -> bool:
    return bool(
        _LIKE_COMMUNICATION.search(name) and _LIKE_COMMUNICATION.search(function_name(name))
    )


def is_copy(name: str) -> bool:
    return bool(_COPY.match(name))


def marker_category(name: str) -> Category | None:
    """The category of a slice on a stream that only waits or records an event. Otherwise None."""
    letters = re.sub(r"[-_ ]", "", name)
    return next((kind for kind, names in _MARKERS.items() if names.fullmatch(letters)), None)


def xla_category(op: str) -> Category:
    """The category of an XLA op, by its `hlo_category` or its name."""
    return next((kind for kind, names in _XLA_OPS.items() if names.match(op)), Category.KERNEL)


def without_noise(name: str) -> str:
    """The name without the parts that most C++ kernels share."""
    return _NOISE.sub("", name)


def told_apart(names: Sequence[str], width: int = 72) -> list[str]:
    """Short forms for a table. Names that would look alike show the place where they differ."""
    full = [printable(without_noise(name)) for name in names]
    short = [shortened(name, width) for name in full]

    def distinctive(name: str, look: str) -> str:
        alike = [other for other, its in zip(full, short, strict=True) if its == look]
        if not (others := [other for other in alike if other != name]):
            return look
        head, lead_in = width // 2, 8
        same = max(_shared_length(name, other) for other in others)
        return f"{name[:head]}...{name[max(same - lead_in, head) :][: width - head - 6]}..."

    return list(map(distinctive, full, short))


def _shared_length(first: str, second: str) -> int:
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def function_name(name: str) -> str:
    """A C++ kernel's name without template arguments and parameters, which name other things."""
    outside, depth = [], 0
    for piece in _BRACKETS.split(without_noise(name)):
        if piece in ("<", "(", ">", ")"):
            depth = depth + 1 if piece in "<(" else max(depth - 1, 0)
        elif not depth:
            outside.append(piece)
    return "".join(outside)
