"""The errors that a collective can end in, and their words."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from millstream.base.errors import CollectiveError, DeadlockError
from millstream.base.sites import Site, quote
from millstream.kernels.collectives.calls import TRANSFER, Call
from millstream.kernels.collectives.communicator import WORLD, runs
from millstream.kernels.collectives.core import Channel

_EFFECT = "_caused_by_peer"
_MOST_ROWS = 8  # Beyond this, ranks that did the same share a row.


def peer_failed(text: str) -> CollectiveError:
    """An error that is an effect, which `run_ranks` passes over in favour of its cause."""
    error = CollectiveError(text)
    vars(error)[_EFFECT] = True
    return error


def is_effect(error: BaseException) -> bool:
    return _EFFECT in vars(error)


class BrokenGroupError(DeadlockError, CollectiveError):
    """An earlier call on the group timed out."""


class Entry(NamedTuple):
    """What is known of one seat in a collective."""

    call: Call | None
    site: Site | str  # Another process's comes as text.
    excuse: str = ""  # Why it takes no part, as in "was cancelled".


def title(channel: Channel, number: int) -> str:
    group = "" if channel.group == WORLD else f" of group {channel.group}"
    if channel.paired:
        source, target = channel.members
        return f"transfer {number + 1} from rank {source} to rank {target}{group}"
    return f"collective {number + 1}{group}"


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {runs(ranks)}"


def table(channel: Channel, entries: Mapping[int, Entry]) -> str:
    """What each rank did, and on which line."""
    rows: dict[object, tuple[list[int], str, str]] = {}
    merges, cells_of = len(channel.members) > _MOST_ROWS, functools.cache(_cells)
    for seat, rank in enumerate(channel.members):
        # By their words, since this process's entries have sites where its peers' have text.
        words = cells_of(entries.get(seat), channel.paired and seat == 1)
        rows.setdefault(words if merges else seat, ([], *words))[0].append(rank)
    cells = [(name_ranks(ranks), did, where) for ranks, did, where in rows.values()]
    first = max(len(who) for who, _, _ in cells)
    second = min(60, max(len(did) for _, did, _ in cells))
    return "\n".join(
        f"  {who:<{first}}  {did:<{second}}  {where}".rstrip() for who, did, where in cells
    )


def _cells(entry: Entry | None, receives: bool) -> tuple[str, str]:
    if entry is None:
        return "has not joined", ""
    where = entry.site if isinstance(entry.site, str) else quote(entry.site)
    return entry.excuse if entry.call is None else _spell(entry.call, receives), where


def _spell(call: Call, receives: bool) -> str:
    name, root = call.kind.name, call.root
    if call.kind is TRANSFER:
        name, root = "recv" if receives else "send", None
    words = _some(call.inputs)
    if call.op is not None:
        words.append(f"op={call.op!r}")
    if root is not None:
        words.append(f"root={root}")
    if call.counts is not None:
        words.append(f"counts={list(call.counts)}")
    told = call.outs and (not call.inputs or call.kind.joins)
    return f"{name}({', '.join(words)}){' into ' + ', '.join(_some(call.outs)) if told else ''}"


def _some(layouts: Sequence[object] | None) -> list[str]:
    return [str(layout) for layout in layouts or ()]


def mismatch(channel: Channel, number: int, entries: Mapping[int, Entry], field: str) -> str:
    advice = (
        "Each recv meets the next send from its source: give it an out= that fits, or none."
        if channel.paired
        else "The ranks of a group must submit the same collectives, in the same order."
    )
    return (
        f"The ranks disagree on {field} in {title(channel, number)}.\n"
        f"{table(channel, entries)}\n{advice}"
    )


def absence(channel: Channel, number: int, entries: Mapping[int, Entry]) -> str:
    absent = sorted(channel.members[seat] for seat, entry in entries.items() if entry.excuse)
    return (
        f"{_capital(title(channel, number))} can't take place without {name_ranks(absent)}.\n"
        f"{table(channel, entries)}"
    )


def overdue(
    channel: Channel,
    number: int,
    entries: Mapping[int, Entry],
    awaited: Sequence[int],
    timeout: float,
    streams: Mapping[int, str],
) -> str:
    """`streams` has what `device.describe()` says on the ranks that could be asked."""
    lines = [
        f"{_capital(title(channel, number))} has waited {timeout:g} s for {name_ranks(awaited)}.",
        table(channel, entries),
    ]
    for rank, text in sorted(streams.items()):
        lines += [f"On rank {rank}:", *(f"  {line}" for line in text.splitlines())]
    lines.append(
        "The group can't be used again. If the ranks were only slow, raise run_ranks(timeout=...)."
    )
    return "\n".join(lines)


def cycle(description: str, titles: Sequence[str]) -> str:
    more = "; and more" if len(titles) > _MOST_ROWS else ""
    return (
        f"These tasks wait for each other, so none of them can end.\n{description}\n"
        f"Stuck: {'; '.join(titles[:_MOST_ROWS])}{more}.\n"
        "Submit them in the same order on every rank, or on separate streams. "
        "To send and receive at once, use send_recv()."
    )


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
