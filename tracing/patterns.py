"""Regular expressions that users give."""

import difflib
import re
from collections.abc import Collection, Iterable

from millstream.base.errors import UsageError
from millstream.tracing.model.kernel_names import function_name
from millstream.tracing.model.timeline import Category
from millstream.tracing.text import shortened

_OFFERED = 3


def compile_pattern(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    if not isinstance(pattern, str | re.Pattern):
        raise UsageError(f"expected a regular expression as a string, not {pattern!r}")
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(
            f"{pattern!r} is not a regular expression: {error}; "
            "put a backslash before a character that is meant as it is"
        ) from None


def compile_patterns(patterns: str | Iterable[str]) -> list[re.Pattern[str]]:
    return [
        compile_pattern(each) for each in ([patterns] if isinstance(patterns, str) else patterns)
    ]


def no_task_matches(
    pattern: re.Pattern[str], slices: Collection[tuple[str, Category]]
) -> UsageError:
    """An error that offers what may have been meant, from a trace's names and categories."""
    text = pattern.pattern
    names = list(dict.fromkeys(name for name, category in slices if category <= Category.PART))
    words = sorted({category.word for _, category in slices if category <= Category.COLLECTIVE})
    problem = f"no task's name or category matches {text!r}"
    if not names:
        return UsageError(f"{problem}: this trace has no kernels, functions or copies")
    if any(text in name for name in names):
        problem += f"; as a regular expression, that name is written {re.escape(text)}"
    elif any(map(re.compile(text, re.IGNORECASE).search, [*names, *words])):
        problem += f"; case matters, unless you write '(?i){text}'"
    elif any(pattern.search(name) for name, _ in slices):
        problem += "; it matches only slices that are not work, such as the host's ops and ranges"
    nearest = ", ".join(f"'{shortened(name)}'" for name in _nearest(text, names))
    return UsageError(
        f"{problem}. The nearest names are {nearest}, and the categories are {', '.join(words)}."
    )


def _nearest(text: str, names: Iterable[str]) -> list[str]:
    """A pattern is usually a part of a name, so each of the name's words is compared too."""
    wanted = re.sub(r"[\W_]", "", text.lower())
    matcher = difflib.SequenceMatcher(b=wanted)

    def ratio(word: str) -> float:
        matcher.set_seq1(word.lower())
        return matcher.ratio()

    def likeness(name: str) -> tuple[bool, float]:
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name[:200])
        letters = re.sub(r"[\W_]", "", name.lower())
        return wanted in letters, max(map(ratio, [letters[:200], *words]))

    functions = dict.fromkeys(function_name(name).strip() or name for name in names)
    return sorted(functions, key=likeness, reverse=True)[:_OFFERED]
