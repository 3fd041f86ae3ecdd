"""What a source of drafts must do, and the simplest one."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class DraftLimits(NamedTuple):
    """Which drafts the next step can afford."""

    max_num_tokens: int
    min_chance: float
    """A draft that is less likely than this to be accepted costs more time than it saves."""


class Proposal(NamedTuple):
    """Drafts for one sequence."""

    token_ids: list[int]
    num_expected: float
    """How many of them will be accepted, on average."""


class Proposer(Protocol):
    """Guesses how one sequence goes on."""

    def propose(
        self, token_ids: Sequence[int], guesses: list[int], limits: DraftLimits
    ) -> Proposal:
        """Return the drafts that are worth checking after `token_ids`, the sequence so far.

        `guesses` are the worker's, from the step that sampled the last token. A proposer is not
        asked after every step, and its drafts may go unused.
        """


class MedusaProposer:
    """Passes on what an adapter's Medusa heads guessed.

    The worker has already paid for them, so they are checked whatever their chance. They claim no
    gain, so that any other proposal that pays goes first.
    """

    def propose(
        self, token_ids: Sequence[int], guesses: list[int], limits: DraftLimits
    ) -> Proposal:
        return Proposal(guesses[: limits.max_num_tokens], num_expected=0)
