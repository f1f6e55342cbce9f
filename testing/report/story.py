"""The steps of a failing run that matter: where it leaves the plain order."""

from collections.abc import Sequence

from millstream.testing.steps import Step, TimerStep

_MOST_LINES = 24
_MOST_HELD = 3


class Story:
    """Steps are put in words as they happen, since an async task's line moves on."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._held: set[Step] = set()
        self._previous = ""

    def chose(self, number: int, steps: Sequence[Step], position: int) -> None:
        chosen = steps[position]
        if position and isinstance(chosen, TimerStep):
            self.happened(number, f"{chosen} overtakes {steps[0]}")
        elif position:
            for step in steps[: min(position, _MOST_HELD)]:
                self.happened(number, f"hold back {step}")
                self._held.add(step)
            if position > _MOST_HELD:
                self.happened(number, f"hold back {position - _MOST_HELD} more")
        elif chosen in self._held:
            self.happened(number - 1, self._previous)
            self.happened(number, f"only now, {chosen}")
        self._previous = str(chosen)

    def happened(self, number: int, text: str) -> None:
        if (line := f"  {number:>4}. {text}") not in self._lines[-2:]:
            self._lines.append(line)

    def __str__(self) -> str:
        if not self._lines:
            return "It needs no special order: it fails even if each task runs as soon as it can."
        lines = self._lines
        if len(lines) > _MOST_LINES:
            lines = [f"  ... {len(lines) - _MOST_LINES} lines, and then:", *lines[-_MOST_LINES:]]
        return "\n".join(["Each task runs as soon as it can, but for these steps:", *lines])
