"""What the scripts' command lines and reports have in common."""

import argparse
import json
import signal
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .pairs import Result

NUM_PAIRS = 9


def positive(text: str) -> int:
    value = int(text)
    if value < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return value


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--json", type=Path, help="write the results to this file")
    return parser


def add_pairs_argument(parser: argparse.ArgumentParser, default: int = NUM_PAIRS) -> None:
    parser.add_argument(
        "--pairs",
        type=positive,
        default=default,
        help="pairs behind each ratio (default: %(default)s)",
    )


def add_comparison_arguments(
    parser: argparse.ArgumentParser, cases: Iterable[str], default_pairs: int = NUM_PAIRS
) -> None:
    """Add --cases, --pairs and --smoke."""
    names = list(cases)
    parser.add_argument(
        "--cases", nargs="+", choices=names, default=names, metavar="CASE", help=" ".join(names)
    )
    add_pairs_argument(parser, default_pairs)
    parser.add_argument(
        "--smoke", action="store_true", help="a toy size, to check that everything runs"
    )


class Report:
    """Prints each result, and keeps a JSON file current in case the run is cut short."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._results: list[Result] = []
        self._facts: dict[str, Any] = {}
        self._save()
        # Unwinding is what ends the servers, some of which may be paused.
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _: sys.exit(128 + received))

    def note(self, **facts: Any) -> None:
        """Add facts to the JSON file, beside the results."""
        self._facts |= facts
        self._save()

    def add(self, result: Result) -> None:
        print(result, flush=True)
        self._results.append(result)
        self._save()

    def finish(self) -> bool:
        """Print all the results together, and say whether every check passed."""
        print("", *self._results, sep="\n")
        return all(result.met for result in self._results)

    def _save(self) -> None:
        if self._path:
            document = {**self._facts, "results": [result.as_json() for result in self._results]}
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(document, indent=2) + "\n")
