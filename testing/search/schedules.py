"""A schedule, and the short string that stands for it.

The string is "v1-" and then, in base 32, unsigned LEB128 numbers: the ordering, the step limit, the
fingerprint, a count of incidents with the kind and ordinal of each, and the form of what follows.
Form 0 lists the choices that aren't the first step, each as a gap and a position. Form 1 is the
uniform policy's seed, form 2 is the seed and the horizon of PCT, and form 3 is the seed of `Lags`.

Later versions have one more number in front, a set of flags. In version 2, 1 is `like_cpu`. Version
3 adds 2 for asyncio, 4 for jitter and 8 for other delays, which form 3 needs.

In version 4, a run also takes options. After the incidents come the lead, if flag 16 is set, the
program's digest, and a count of the answers that aren't the first option, with the actor, the
ordinal and the position of each. An actor n is written as 2n, or as -2n - 1 if it is negative. The
forms with a seed end with the policy's span.
"""

import base64
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import attrs

from millstream.base.errors import UsageError
from millstream.testing.loops.protocol import VERSION, LoopName
from millstream.testing.run.stage import Ordering
from millstream.testing.search.incidents import KINDS, Incident
from millstream.testing.search.policies import Lags, Policy, Priorities, Sampler, Script, Uniform
from millstream.testing.steps import Place

MAX_STEPS = 200_000

_ORDERINGS: tuple[Ordering | None, ...] = (None, "auto", "explicit")
_LIKE_CPU, _ASYNCIO, _JITTER, _DELAYS, _LEAD = 1, 2, 4, 8, 16
_FLAGS_BELOW = {1: 1, 2: 2, 3: 16, 4: 32}  # By version.


class Seeded(NamedTuple):
    """Stands for a built-in policy's choices, where a list of them would be long."""

    seed: int
    horizon: int | None  # Of PCT.
    lags: bool = False
    span: int = 0  # See `Sampler`.


@attrs.frozen(kw_only=True)
class Schedule:
    version: int = VERSION
    ordering: Ordering | None = None
    max_steps: int = MAX_STEPS
    like_cpu: bool = False  # See `World.like_cpu`.
    loop: LoopName = "trio"
    jitter: bool = False
    delays: bool = False  # Whether the search has met any pause, late sleep or thread.
    lead: int = 0  # A wait may end so many nanoseconds before a deadline, as well as just before.
    incidents: frozenset[Incident] = frozenset()
    choices: Mapping[int, int] | Seeded = attrs.field(factory=dict)
    answers: Mapping[Place, int] = attrs.field(factory=dict)  # Beside a seed, only the chances.
    fingerprint: int = 0  # Of the steps that the run took.
    digest: int = 0  # Of the program, if it failed.

    def policy(self) -> Policy:
        """One that makes these choices, ready for a run."""
        choices = self.choices
        if not isinstance(choices, Seeded):
            script = Script(choices, self.answers)
            script.begin(0)
            return script
        sampler: Sampler = Lags() if choices.lags else Uniform()
        sampler = sampler if choices.horizon is None else Priorities(choices.horizon)
        sampler.span = choices.span
        sampler.begin(choices.seed)
        return sampler

    def __str__(self) -> str:
        limit = 0 if self.max_steps == MAX_STEPS else self.max_steps
        numbers = [_ORDERINGS.index(self.ordering), limit, self.fingerprint, len(self.incidents)]
        for kind, ordinal in sorted(self.incidents):
            numbers += KINDS.index(kind), ordinal
        if self.version >= 4:
            numbers += [self.lead] * bool(self.lead)
            numbers += self.digest, len(self.answers)
            for (actor, ordinal), answer in sorted(self.answers.items()):
                numbers += max(2 * actor, -2 * actor - 1), ordinal, answer
        if isinstance(self.choices, Seeded):
            seed, horizon, lags, span = self.choices
            numbers += (3 if lags else 1, seed) if horizon is None else (2, seed, horizon)
            numbers += [span] * (self.version >= 4)
        else:
            numbers.append(0)
            for previous, number in itertools.pairwise([0, *sorted(self.choices)]):
                numbers += number - previous, self.choices[number]
        flags = _LIKE_CPU * self.like_cpu | _ASYNCIO * (self.loop == "asyncio")
        flags |= _JITTER * self.jitter | _DELAYS * self.delays | _LEAD * bool(self.lead)
        packed = _pack([flags, *numbers] if self.version > 1 else numbers)
        return f"v{self.version}-{base64.b32encode(packed).decode().rstrip('=').lower()}"

    @classmethod
    def parse(cls, text: object) -> "Schedule":
        match = re.fullmatch(r"v(\d+)-(\w+)", text.strip()) if isinstance(text, str) else None
        if match and not 1 <= int(match[1]) <= VERSION:
            raise UsageError(
                f"{text!r} is a schedule of version {match[1]}, and this millstream reads those up "
                f"to {VERSION}. Upgrade it, or run explore() again for a new schedule."
            )
        try:
            if match:
                padding = "=" * (-len(match[2]) % 8)
                numbers = _unpack(base64.b32decode(match[2] + padding, casefold=True))
                flags = 0 if int(match[1]) == 1 else next(numbers)
                if flags < _FLAGS_BELOW[int(match[1])]:
                    return cls._read(int(match[1]), flags, numbers)
        except (ValueError, IndexError, StopIteration):
            pass
        what = f"a schedule of version {match[1]}" if match else "a schedule"
        raise UsageError(f"{text!r} is not {what}. Pass a ScheduleFailure's .schedule, whole.")

    @classmethod
    def _read(cls, version: int, flags: int, numbers: Iterator[int]) -> "Schedule":
        ordering, limit, fingerprint, count = itertools.islice(numbers, 4)
        incidents = [Incident(KINDS[next(numbers)], next(numbers)) for _ in range(count)]
        lead = next(numbers) if flags & _LEAD else 0
        digest, count = itertools.islice(numbers, 2) if version >= 4 else (0, 0)
        answers = {}
        for _ in range(count):
            actor, ordinal, answer = itertools.islice(numbers, 3)
            answers[~(actor // 2) if actor % 2 else actor // 2, ordinal] = answer
        form, *rest = numbers
        span = rest.pop() if form and version >= 4 else 0
        choices: Mapping[int, int] | Seeded
        if form == 0:
            choices = dict(zip(itertools.accumulate(rest[::2]), rest[1::2], strict=True))
        elif form == len(rest) <= 2:
            choices = Seeded(rest[0], rest[1] if form == 2 else None, span=span)
        elif form == 3 and len(rest) == 1 and flags & _DELAYS:
            choices = Seeded(rest[0], None, lags=True, span=span)
        else:
            raise ValueError(form)
        return cls(
            version=version,
            ordering=_ORDERINGS[ordering],
            max_steps=limit or MAX_STEPS,
            like_cpu=bool(flags & _LIKE_CPU),
            loop="asyncio" if flags & _ASYNCIO else "trio",
            jitter=bool(flags & _JITTER),
            delays=bool(flags & _DELAYS),
            lead=lead,
            incidents=frozenset(incidents),
            choices=choices,
            answers=answers,
            fingerprint=fingerprint,
            digest=digest,
        )


def _pack(numbers: Iterable[int]) -> bytes:
    packed = bytearray()
    for number in numbers:
        while number >= 0x80:
            packed.append(number & 0x7F | 0x80)
            number >>= 7
        packed.append(number)
    return bytes(packed)


def _unpack(packed: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in packed:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield number
            number = shift = 0
    if shift:
        raise ValueError("The last number is cut short.")
