"""Phrases shared by notes and error messages."""

from collections.abc import Iterable


def listed(items: Iterable[object], most: int = 12) -> str:
    """`items` quoted and joined by commas, with a count in place of all but the first `most`."""
    everything = list(items)
    shown = ", ".join(repr(item) for item in everything[:most])
    return shown if len(everything) <= most else f"{shown} and {len(everything) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
