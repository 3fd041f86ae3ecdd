"""Rewrites the arguments of `vllm serve` as those of `lora-serve serve`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from lora_serve.commands.vllm_flags import RULES, RefusedFlagError, Rule
from lora_serve.errors import ConfigError


@dataclass(frozen=True)
class Translation:
    """A command line in our own flags, and what was left out of it."""

    arguments: list[str]
    note: str
    """One line about the flags that change nothing. It is empty if there are none."""
    refusals: list[str]
    """Each flag that has no equivalent, and what to use."""


@dataclass
class _Option:
    """A flag, and the words up to the next one. Its values come first among those."""

    flag: str
    attached: str | None = None
    """What followed an `=`."""
    words: list[str] = field(default_factory=list)

    def as_given(self) -> list[str]:
        return [self.flag if self.attached is None else f"{self.flag}={self.attached}", *self.words]

    def split(self, rule: Rule, *, has_model: bool) -> tuple[list[str], list[str]]:
        """Return the flag's values, and the positional arguments that follow them."""
        if self.attached is not None:
            return [self.attached], self.words
        if isinstance(rule.num_values, int):
            num_values: int = rule.num_values
        elif rule.num_values == "+ or model" and not has_model:
            num_values = max(len(self.words) - 1, 1)
        else:
            num_values = len(self.words)
        return self.words[:num_values], self.words[num_values:]


def translate(arguments: Sequence[str]) -> Translation:
    """Translate what follows `serve`. A line in our own flags keeps its meaning."""
    positionals, options = _parse(arguments)
    options = _with_config_file(options, has_model=bool(positionals))
    has_model = bool(positionals) or any(option.flag == "--model" for option in options)

    own_flags: list[str] = []
    no_op_flags: dict[str, list[str]] = defaultdict(list)
    refusals = []
    for option in options:
        if option.flag == "--model":
            positionals += [option.attached] if option.attached else []
            positionals += option.words
            continue
        if not (rule := RULES.get(option.flag)):
            own_flags += option.as_given()
            continue

        values, following = option.split(rule, has_model=has_model)
        positionals += following
        try:
            if rule.num_values and not values:
                raise RefusedFlagError("expected a value")
            if translated := rule.translate(*values):
                own_flags += translated
            else:
                no_op_flags[rule.why_no_op].append(option.flag)
        except RefusedFlagError as advice:
            refusals.append(f"{option.flag}: {advice}")
    return Translation(positionals + own_flags, _note(no_op_flags), refusals)


def _parse(arguments: Sequence[str]) -> tuple[list[str], list[_Option]]:
    """Return the words before the first flag, and then each flag, with dashes for underscores."""
    leading_words: list[str] = []
    options: list[_Option] = []
    for argument in arguments:
        name, equals, attached = argument.partition("=")
        if level := re.fullmatch(r"-O(\d?)", name):
            options.append(_Option("--optimization-level", level[1] or attached or None))
        elif re.fullmatch(r"--\S*|-[A-Za-z]\S*", name):
            options.append(_Option(name.replace("_", "-"), attached if equals else None))
        else:
            (options[-1].words if options else leading_words).append(argument)
    return leading_words, options


def _with_config_file(options: list[_Option], *, has_model: bool) -> list[_Option]:
    """Replace `--config` by the options of its file. They come first, so the others win."""
    given = {option.flag for option in options} | ({"--model"} if has_model else set())
    expanded = []
    for option in options:
        if option.flag != "--config":
            expanded.append(option)
            continue
        paths = option.words if option.attached is None else [option.attached, *option.words]
        if len(paths) != 1:
            raise ConfigError("--config takes one YAML file, and comes after the model")
        expanded[:0] = (own for own in _read_config(Path(paths[0])) if own.flag not in given)
    return expanded


def _read_config(path: Path) -> Iterator[_Option]:
    try:
        settings = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        # The parser's own message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        where = f", at line {mark.line + 1}" if mark else ""
        raise ConfigError(f"{path} is not valid YAML{where}") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} must be a mapping from flags, without their dashes, to values")

    for key, value in settings.items():
        name = str(key).replace("_", "-")
        match value:
            case None | []:
                continue
            case True:
                yield _Option(f"--{name}")
            case False:
                if f"--no-{name}" in RULES:
                    yield _Option(f"--no-{name}")
            case list():
                yield _Option(f"--{name}", words=list(map(_as_word, value)))
            case _:
                yield _Option(f"--{name}", _as_word(value))


def _as_word(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def _note(no_op_flags: dict[str, list[str]]) -> str:
    reasons = "; ".join(f"{', '.join(flags)} ({why})" for why, flags in no_op_flags.items())
    return f"These flags of vLLM change nothing here: {reasons}" if reasons else ""
