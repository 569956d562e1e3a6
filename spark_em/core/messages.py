"""Formatting of counts and names for error messages and summaries."""

from collections.abc import Iterable


def format_count(count: int, noun: str) -> str:
    """Return text such as `1 row` or `1,200 rows`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_names(names: Iterable[object], max_count: int = 20) -> str:
    """Return the first `max_count` names in quotes, and the number of those omitted."""
    quoted = [f'"{name}"' for name in names]
    text = ", ".join(quoted[:max_count])
    return text if len(quoted) <= max_count else f"{text} and {len(quoted) - max_count} more"
