"""Matches module names as PEFT does, within a budget, since users write the patterns."""

import re
import time
from collections.abc import Collection, Iterator, Mapping

import regex

from lora_serve.adapters import limits
from lora_serve.errors import AdapterError


def suffixes(name: str) -> Iterator[str]:
    """Yield `a.b.c`, `b.c` and `c`: the spellings by which a list can select a module."""
    while name:
        yield name
        name = name.partition(".")[2]


def is_listed(name: str, listed: Collection[str]) -> bool:
    """Tell whether a list such as `modules_to_save` selects the module."""
    # The last component is by far the most common spelling.
    return name.rpartition(".")[2] in listed or any(suffix in listed for suffix in suffixes(name))


class PatternMatcher:
    """Matches the patterns of one config. All calls share one budget of this thread's CPU time."""

    def __init__(self) -> None:
        self._seconds_left = limits.PATTERN_SECONDS

    def select(self, setting: str, selector: str | list[str], names: Collection[str]) -> set[str]:
        """Return the names that a setting such as `target_modules` selects.

        A string is a regular expression for the whole name. A list holds names and suffixes.
        """
        if isinstance(selector, str):
            return self._fullmatch(setting, selector, selector, names)
        listed = set(selector)
        return {name for name in names if listed and is_listed(name, listed)}

    def look_up(
        self, setting: str, by_pattern: Mapping[str, float], names: Collection[str]
    ) -> dict[str, float]:
        """Give names their values from a setting such as `rank_pattern`.

        A name takes the value of the first pattern that matches it from a dot to its end.
        """
        if not by_pattern:
            return {}
        # Trainers write one plain name per module, and matching all against all would take seconds.
        by_suffix: dict[str, set[str]] = {}
        for name in names:
            for suffix in suffixes(name):
                by_suffix.setdefault(suffix, set()).add(name)

        values: dict[str, float] = {}
        for pattern, value in by_pattern.items():
            matched = by_suffix.get(pattern)
            if not matched:
                matched = self._fullmatch(setting, pattern, rf"(.*\.)?({pattern})", names)
            for name in matched:
                values.setdefault(name, value)
        return values

    def _fullmatch(
        self, setting: str, as_written: str, pattern: str, names: Collection[str]
    ) -> set[str]:
        """Return the names that match, and charge the time. An error quotes `as_written`."""
        started = time.thread_time()
        try:
            _check_compile_cost(pattern)
            compiled = regex.compile(pattern, cache_pattern=False)
            return {
                name for name in names if compiled.fullmatch(name, timeout=self._time_left(started))
            }
        except (TimeoutError, RecursionError, MemoryError):
            raise AdapterError(
                f"{setting}: matching {as_written[:80]!r} costs too much; simplify it"
            ) from None
        except (regex.error, ValueError, LookupError, OverflowError) as error:
            raise AdapterError(
                f"{setting}: {as_written[:80]!r} is not a regular expression: {error}"
            ) from None
        finally:
            self._seconds_left -= time.thread_time() - started

    def _time_left(self, started: float) -> float:
        seconds = self._seconds_left - (time.thread_time() - started)
        if seconds <= 0:
            raise TimeoutError
        return seconds


def _check_compile_cost(pattern: str) -> None:
    """Raise `TimeoutError` for a pattern that may take too long to compile.

    Compiling has no timeout, and writes out counted repeats, which may be nested.
    """
    length = len(pattern)
    for digits in re.findall(r"\{([\d\s]{1,20})", pattern[: limits.PATTERN_LENGTH]):
        num_repeats = int("".join(digits.split()) or 1)
        length *= max(num_repeats, 1)
    if length > limits.PATTERN_LENGTH:
        raise TimeoutError
