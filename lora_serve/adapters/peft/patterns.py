"""Matching module names as PEFT does, within a budget, since the patterns are users' regular expressions."""

import re
import time
from collections.abc import Collection, Iterator, Mapping

import regex

from lora_serve.adapters import limits
from lora_serve.errors import AdapterError


def suffixes(name: str) -> Iterator[str]:
    """`a.b.c`, `b.c` and `c`: the list entries that select a module."""
    while name:
        yield name
        name = name.partition(".")[2]


def is_listed(name: str, entries: Collection[str]) -> bool:
    return name.rpartition(".")[2] in entries or any(suffix in entries for suffix in suffixes(name))


class Matcher:
    """All of its calls share one budget of this thread's CPU time."""

    def __init__(self) -> None:
        self._seconds_left = limits.PATTERN_SECONDS

    def select(self, setting: str, selector: str | list[str], names: Collection[str]) -> set[str]:
        """A string is a regular expression for the whole name, and a list holds names and suffixes."""
        if isinstance(selector, str):
            return self._fullmatch(setting, selector, selector, names)
        entries = set(selector)
        return {name for name in names if entries and is_listed(name, entries)}

    def look_up(
        self, setting: str, table: Mapping[str, float], names: Collection[str]
    ) -> dict[str, float]:
        """For each name that some key matches from a dot to its end, the value of the first such key."""
        if not table:
            return {}
        # Trainers write one plain name per module, and matching all against all would take seconds.
        by_suffix: dict[str, set[str]] = {}
        for name in names:
            for suffix in suffixes(name):
                by_suffix.setdefault(suffix, set()).add(name)
        values: dict[str, float] = {}
        for key, value in table.items():
            for name in by_suffix.get(key) or self._fullmatch(
                setting, key, rf"(.*\.)?({key})", names
            ):
                values.setdefault(name, value)
        return values

    def _fullmatch(
        self, setting: str, written: str, pattern: str, names: Collection[str]
    ) -> set[str]:
        started = time.thread_time()
        try:
            _check_compile_cost(pattern)
            compiled = regex.compile(pattern, cache_pattern=False)
            return {
                name for name in names if compiled.fullmatch(name, timeout=self._time_left(started))
            }
        except (TimeoutError, RecursionError, MemoryError):
            raise AdapterError(
                f"{setting}: matching {written[:80]!r} costs too much; simplify it"
            ) from None
        except (regex.error, ValueError, LookupError, OverflowError) as error:
            raise AdapterError(
                f"{setting}: {written[:80]!r} is not a regular expression: {error}"
            ) from None
        finally:
            self._seconds_left -= time.thread_time() - started

    def _time_left(self, started: float) -> float:
        if (seconds := self._seconds_left - (time.thread_time() - started)) <= 0:
            raise TimeoutError
        return seconds


def _check_compile_cost(pattern: str) -> None:
    """Compiling has no timeout, and writes out counted repeats, which may be nested."""
    length = len(pattern)
    for count in re.findall(r"\{([\d\s]{1,20})", pattern[: limits.PATTERN_LENGTH]):
        length *= max(int("".join(count.split()) or 1), 1)
    if length > limits.PATTERN_LENGTH:
        raise TimeoutError
