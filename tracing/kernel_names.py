"""What a kernel's name says about it."""

import re

from millstream.tracing.timeline import Category

_COMMUNICATION = re.compile(
    r"""
    ^(nccl|rccl|msccl|hccl|hcom) | ::(nccl|rccl|msccl)\w*kernel | nvshmem | rocshmem
    # The all-reduces of symmetric memory and of serving stacks.
    | multimem_(all|reduce|one_shot|broadcast) | (one|two)_?shot_?(all_?reduce|all_?gather)
    | cross_device_reduce | allreduce_fusion_kernel | quickreduce::
    # DeepEP. Elsewhere, these two words also name compute kernels.
    | (deep_ep|dpsk::ep)::(\w+::)*(cached_)?(notify_)?(dispatch|combine)
    """,
    re.IGNORECASE | re.VERBOSE,
)
_LIKE_COMMUNICATION = re.compile(
    r"(?i)(?<![a-z])(all_?reduce|all_?gather|reduce_?scatter|all_?(to|2)_?all|send_?recv)"
    r"|(?-i:All(Reduce|Gather|To[Aa]ll)|ReduceScatter|SendRecv)"
)
_COPY = re.compile(r"(?i)mem(cpy|set)|Copy(Device|Host|Buffer)|Fill(Buffer|Memory)|dma")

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
    return bool(_COMMUNICATION.search(_function(name)))


def looks_like_communication(name: str) -> bool:
    return bool(_LIKE_COMMUNICATION.search(name) and _LIKE_COMMUNICATION.search(_function(name)))


def is_copy(name: str) -> bool:
    return bool(_COPY.match(name))


def xla_category(op: str) -> Category:
    """The category of an XLA op, by its `hlo_category` or its name."""
    return next((kind for kind, names in _XLA_OPS.items() if names.match(op)), Category.KERNEL)


def without_noise(name: str) -> str:
    """The name without the parts that most C++ kernels share."""
    return _NOISE.sub("", name)


def _function(name: str) -> str:
    """A C++ kernel's name without template arguments and parameters, which name other things."""
    outside, depth = [], 0
    for piece in _BRACKETS.split(without_noise(name)):
        if piece in ("<", "(", ">", ")"):
            depth = depth + 1 if piece in "<(" else max(depth - 1, 0)
        elif not depth:
            outside.append(piece)
    return "".join(outside)
