"""A grammar's masks for drafts, against those that it gives token by token."""

import pytest

from lora_serve import SamplingParams
from lora_serve.engine.admission import ModelLimits, admit
from lora_serve.engine.structured_output.matcher import GrammarMatcher
from lora_serve.errors import RequestError
from tests.tiny import END_TOKEN, VOCAB_SIZE, make_tokenizer

DEAD_END = "start: /[ax]/ /[by]/ NOTHING\nNOTHING: /c+/ & /d+/"
A, B = b"ab"


def test_a_draft_does_not_turn_a_grammars_failure_into_the_end_of_the_reply(tmp_path):
    make_tokenizer().save_pretrained(tmp_path)
    limits = ModelLimits(16, VOCAB_SIZE, frozenset([END_TOKEN]))
    request = admit([0], SamplingParams(max_tokens=8, grammar=DEAD_END), None, limits)
    plain, drafting = (GrammarMatcher(request, VOCAB_SIZE, lambda _: tmp_path) for _ in range(2))

    one_by_one = plain.masks([], []) + plain.masks([A], [])
    assert drafting.masks([], [A, B]) == one_by_one
    for matcher, new_token_ids in (plain, [B]), (drafting, [A, B]):
        with pytest.raises(RequestError, match="cannot be followed"):
            matcher.masks(new_token_ids, [])
