"""Names and quantities as a terminal shows them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

_REASONS = {
    "worker": "no free worker",
    "host": "nothing submitted",
    "batch": "batch filling",
    "loop_blocked": "loop blocked",
    "awaits": "other awaits",
}
_CAUSES = {
    "work": "its own work",
    "queue": "waiting in a queue",
    "batch": "waiting for a batch to fill",
    "loop_blocked": "a blocked loop",
    "awaits": "other awaits",
    "unrecorded": "awaits, or tasks from before the trace begins",
    "communication": "exposed communication",
    "peers": "waiting for peers",
}


def printable(text: str) -> str:
    """The text with whatever could steer a terminal or break a line written as an escape."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def shortened(text: str, width: int = 72) -> str:
    """Printable, and without its middle if need be, since long names often differ at the end."""
    text = printable(text)
    if len(text) <= width:
        return text
    tail = width // 3
    return f"{text[: width - tail - 3]}...{text[-tail:]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def ranks_named(ranks: Sequence[int]) -> str:
    """As in "rank 2", "ranks 0, 1 and 3" or "ranks 0, 1, 2, 3 and 60 more"."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    *first, last = ranks if len(ranks) <= 5 else [*ranks[:4], f"{len(ranks) - 4} more"]
    return f"ranks {', '.join(map(str, first))} and {last}"


def duration(microseconds: float) -> str:
    if microseconds >= 1e6:
        return f"{microseconds / 1e6:,.2f} s"
    if microseconds >= 1e3:
        return f"{microseconds / 1e3:.2f} ms"
    if microseconds >= 1:
        return f"{microseconds:.1f} us"
    return f"{microseconds * 1000:.0f} ns" if microseconds else "0"


def change(before: float, after: float) -> str:
    """As in "+1.20 ms"."""
    sign = "+" if after > before else "-" if after < before else ""
    return sign + duration(abs(after - before))


def reason_named(word: str) -> str:
    return _REASONS.get(word, word)


def cause_named(word: str) -> str:
    """One of a step's `causes_us`, as it reads after "more of"."""
    return _CAUSES.get(word) or f"idle time ({reason_named(word)})"


def by_reason(times: Mapping[str, float]) -> str:
    longest_first = sorted(times.items(), key=lambda item: -item[1])
    return ", ".join(f"{reason_named(why)} {duration(time)}" for why, time in longest_first)


def table(rows: Sequence[Sequence[str]], alignment: str) -> Iterator[str]:
    """Indented lines. `alignment` has a `<` or a `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignment, widths, strict=True)
        yield "".join(f"  {cell:{side}{width}}" for cell, side, width in cells).rstrip()


def paragraphs(sections: Iterable[Iterable[str]]) -> str:
    """The sections that have any lines, with blank lines between them."""
    return "\n\n".join(filter(None, map("\n".join, sections)))
