"""What `device.synchronize()` waits for, in a form that any number of calls can share."""

from collections.abc import Iterator

from millstream.streams.engine.core import Node


class Frontier:
    """The last task of each busy lane, latest first, as a list that ends in an earlier frontier."""

    __slots__ = ("node", "rest")

    def __init__(self, node: Node, rest: "Frontier | None") -> None:
        self.node = node
        self.rest = rest

    @classmethod
    def extend(cls, earlier: "Frontier | None", lasts: list[Node]) -> "Frontier | None":
        link = _skip_ended(earlier)
        for node in sorted(lasts, key=lambda node: node.id):
            link = cls(node, link)
        return link

    def __iter__(self) -> Iterator[Node]:
        """Each task that is still unfinished when it is asked for. On the loop's thread."""
        link = _skip_ended(self)
        while link is not None:
            yield link.node
            link.rest = _skip_ended(link.rest)
            link = link.rest


def _skip_ended(link: Frontier | None) -> Frontier | None:
    """Also points the links that it passes at the answer, so that none is passed often."""
    passed = []
    while link is not None and link.node.done:
        passed.append(link)
        link = link.rest
    for each in passed:
        each.rest = link
    return link
