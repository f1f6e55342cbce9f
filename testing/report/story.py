"""The steps of a failing run that matter: where it leaves the plain order, and what gets by."""

from collections.abc import Sequence

from millstream.testing.steps import DelayStep, DeviceStep, Step, TimerStep

_MOST_LINES = 24
_MOST_HELD = 3
_MOST_MEANWHILE = 3
_INDENT = "\n" + " " * 10


class Story:
    """Steps are put in words as they happen, since an async task's line moves on."""

    def __init__(self) -> None:
        self._lines: list[tuple[int, str]] = []
        self._held: set[Step] = set()
        # Of each actor that has gone by since the last line, its latest step.
        self._meanwhile: dict[int, tuple[int, str]] = {}

    def chose(self, number: int, steps: Sequence[Step], position: int) -> None:
        chosen = steps[position]
        if position and isinstance(chosen, TimerStep):
            self.happened(number, f"{chosen} overtakes {steps[0]}")
            self._held.add(steps[0])
            return
        passed = [step for step in steps[:position] if step not in self._held]
        for step in passed[:_MOST_HELD]:
            self.happened(number, f"hold back {step}")
            self._held.add(step)
        if len(passed) > _MOST_HELD:
            self.happened(number, f"hold back {len(passed) - _MOST_HELD} more")
        if chosen in self._held:
            self._held.remove(chosen)
            if self._meanwhile:
                self._lines += self._passers()
                self.happened(number, f"only now, {chosen}")
        elif self._held and _is_the_programs(chosen):
            self._meanwhile[chosen.actor] = number, f"meanwhile, {chosen}".partition("\n")[0]

    def happened(self, number: int, text: str) -> None:
        self._lines.append((number, text))
        self._meanwhile = {}

    def _passers(self) -> list[tuple[int, str]]:
        return sorted(list(self._meanwhile.values())[:_MOST_MEANWHILE])

    def __str__(self) -> str:
        if not self._lines:
            return "It needs no special order: it fails even if each task runs as soon as it can."
        told = ["Each task runs as soon as it can, but for these steps:"]
        lines = [*self._lines, *self._passers()]
        if len(lines) > _MOST_LINES:
            told.append(f"  ... {len(lines) - _MOST_LINES} lines, and then:")
        quoted: list[str] = []
        for number, text in lines[-_MOST_LINES:]:
            what, _, source = text.partition("  ")  # That is quoted only the first time.
            is_new = not any(each.endswith(source) for each in quoted)
            told.append(f"  {number:>4}. {text if is_new else what}".replace("\n", _INDENT))
            quoted.append(source)
        return "\n".join(told)


def _is_the_programs(step: Step) -> bool:
    """Whether it runs the program's code, or lets that go on. Bookkeeping has no line of source."""
    if isinstance(step, DeviceStep):
        return step.subject.phase == "run"
    return isinstance(step, DelayStep) or "  " in str(step)
