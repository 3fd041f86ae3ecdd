"""Trial compilation of grammars."""

import asyncio
import signal

import pytest

from lora_serve.errors import RequestError, UnavailableError
from lora_serve.sandbox import grammars
from lora_serve.sandbox.grammars import check_grammar, check_grammar_async
from lora_serve.sandbox.sandbox import pack
from lora_serve.text.grammar import json_grammar
from tests.sandbox import work
from tests.text.schemas import chain_of_references


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "objekt"}, "Invalid type: objekt"),
        (
            {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
            'Unimplemented keys: ."uniqueItems',
        ),
        ({"$ref": "other.json"}, r"JSON schema: [^|]*other\.json"),
        (chain_of_references(10_000), "too deeply nested"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        check_grammar(json_grammar(schema), "response_format")
    assert refusal.value.param == "response_format"


def test_a_kill_from_outside_is_not_blamed_on_the_schema_or_remembered(monkeypatch):
    grammar = json_grammar({"const": "killed"})
    with monkeypatch.context() as patch:
        patch.setattr(grammars, "pack", lambda *_: pack(work.die, signal.SIGKILL))
        with pytest.raises(UnavailableError):
            check_grammar(grammar, "response_format")
    check_grammar(grammar, "response_format")


def test_requests_with_one_schema_share_one_trial(monkeypatch):
    trials = []
    monkeypatch.setattr(grammars, "pack", lambda *call: trials.append(call) or pack(*call))

    async def burst():
        grammar = json_grammar({"const": "shared"})
        await asyncio.gather(*(check_grammar_async(grammar, "response_format") for _ in range(50)))

    asyncio.run(burst())
    assert len(trials) == 1
