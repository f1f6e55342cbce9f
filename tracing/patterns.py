"""Regular expressions that users give."""

import re
from collections.abc import Iterable

from millstream.base.errors import UsageError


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
