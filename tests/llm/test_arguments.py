"""Whatever a caller hands to `LLM`, it gets a result or a `LoraServeError`, and lives on."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import llguidance
import numpy as np
import pytest
import torch

from lora_serve import LoraServeError, SamplingParams
from lora_serve.engine.structured_output.matcher import GrammarMatcher
from lora_serve.text.grammar import json_grammar
from tests import tiny
from tests.local import LocalLLM, greedy
from tests.text import vocabularies
from tests.text.schemas import chain_of_references

HELLO = [{"role": "user", "content": "hi"}]
NAN = float("nan")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def _llm(base):
    with LocalLLM(base) as llm:
        yield llm


@pytest.fixture
def llm(_llm):
    yield _llm
    assert len(_llm.generate("a", greedy(2))[0].tokens) == 2


def with_tokenizer(folder, base, template=None, **parts):
    """An adapter with the base's tokenizer, but for its template or parts of its tokenizer.json."""
    tiny.make_adapter(folder, base, 1)
    shutil.copy(base / "tokenizer_config.json", folder)
    (folder / "tokenizer.json").write_text(
        json.dumps(json.loads((base / "tokenizer.json").read_text()) | parts)
    )
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.mark.parametrize(
    "kind", [float, np.int32, np.float32, torch.tensor], ids=lambda kind: kind.__name__
)
def test_numbers_of_other_types_mean_the_integer(llm, kind):
    plain = {
        "top_k": 40,
        "logprobs": 1,
        "prompt_logprobs": 2,
        "max_tokens": 4,
        "seed": 7,
        "temperature": 2,
    }
    params = SamplingParams(
        **{name: kind(value) for name, value in plain.items()}, logit_bias={kind(9): kind(3)}
    )
    (expected,) = llm.generate([[5, 6, 7]], SamplingParams(**plain, logit_bias={9: 3}))
    assert llm.generate([[kind(5), kind(6), kind(7)]], params) == [expected]


def test_prompts_may_be_arrays(llm):
    expected = llm.generate([[5, 6], [7, 8]], greedy())
    for prompts in (
        np.array([[5, 6], [7, 8]]),
        torch.tensor([[5, 6], [7, 8]]),
        [np.array([5, 6]), range(7, 9)],
    ):
        assert llm.generate(prompts, greedy()) == expected


def test_what_worked_by_chance_still_does(llm):
    biases = {9: 100}
    params = SamplingParams(
        logprobs=True, ignore_eos=1, seed=-(2**70), stop=["x"], logit_bias=biases, top_k=2**40
    )
    biases["late"] = None
    (completion,) = llm.generate("a", params)
    assert (completion.token_ids, len(completion.tokens[0].top)) == ([9] * 16, 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("top_k", value) for value in (40.5, "40", None, NAN, float("inf"), [40], np.ones(2))),
        *(("temperature", value) for value in (NAN, "1", None, 10**400, 1j)),
        *(("seed", value) for value in (10**5000, 0.5, "seven")),
        *(
            ("logit_bias", value)
            for value in ({"9": 1}, {9.5: 1}, {9: "1"}, {9: NAN}, {None: 1}, [9])
        ),
        *(("stop", value) for value in (7, [7], [None], b"x", [["x"]], "\ud800")),
        *(("grammar", value) for value in ({"type": "object"}, b"start: /a/", "\ud800")),
        ("ignore_eos", "false"),
        ("max_tokens", 1.5),
        ("logprobs", 0.5),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_a_bad_parameter_is_refused_by_name(name, value):
    with pytest.raises(LoraServeError, match=name) as refusal:
        SamplingParams(**{name: value})
    assert refusal.value.param == name


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        *(
            ("generate", [prompts])
            for prompts in (None, 7, b"ab", [None], [{5, 6}], np.array([5, 6]), "\ud800")
        ),
        *(("generate", [[[5, token]]]) for token in (6.5, "6", None, NAN, [6], 2**64, -1)),
        *(("generate", ["a", params]) for params in ({"max_tokens": 1}, [None], 7)),
        *(
            ("generate", ["a", None, adapter])
            for adapter in (7, {7: 1}, {}, "a\0b", "~nobody-at-all/a")
        ),
        ("generate", ["a", SamplingParams(logit_bias={10**9: 1})]),
        ("generate", ["a", SamplingParams(grammar="not a grammar")]),
        ("generate", ["a", SamplingParams(grammar="{")]),
        ("generate", ["a", SamplingParams(grammar=json_grammar(chain_of_references(10_000)))]),
        *(
            ("chat", [chats])
            for chats in (None, "hi", ["hi"], HELLO[0], [[]], [[HELLO]], [HELLO, None], [[7]])
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_call_is_refused(llm, method, arguments):
    with pytest.raises(LoraServeError):
        getattr(llm, method)(*arguments)


@pytest.mark.parametrize("part", [{"type": "image"}, {"type": "audio", "url": "a"}, {"video": "a"}])
def test_media_in_a_chat_is_refused(llm, part):
    with pytest.raises(LoraServeError, match="only text is served"):
        llm.chat([{"role": "user", "content": [{"type": "text", "text": "hi"}, part]}])


def test_a_request_that_breaks_in_the_engine_fails_alone(llm):
    broken = SamplingParams()
    object.__setattr__(broken, "top_k", 1.5)
    with pytest.raises(LoraServeError, match="could not be started"):
        llm.generate("a", broken)


def test_a_greedy_template_fails_its_own_chat(llm, base, tmp_path):
    adapter = with_tokenizer(tmp_path, base, "{{ messages[0].content * 1000000000 }}")
    with pytest.raises(LoraServeError, match="512 MiB of memory"):
        llm.chat(HELLO, adapter=adapter)
    with pytest.raises(LoraServeError, match="a scale must be a number"):
        llm.generate("a", adapter={adapter: "half"})


def test_a_grammar_does_not_run_an_adapters_normaliser(llm, base, tmp_path):
    """llguidance would tokenise the forced text with it, in the engine's own process."""
    adapter = with_tokenizer(tmp_path, base, normalizer=vocabularies.replacing("z", "y" * 100))
    params = SamplingParams(grammar=json_grammar({"const": "zebra"}), temperature=0)
    assert llm.generate("a", params, adapter)[0].text == '"zebra"'


def test_sequences_with_one_grammar_share_one_compilation(llm, monkeypatch):
    compiled, matcher = [], llguidance.LLMatcher
    monkeypatch.setattr(
        llguidance, "LLMatcher", lambda *a, **k: compiled.append(a) or matcher(*a, **k)
    )
    words = [f"{number:03}" for number in range(1000)]
    params = SamplingParams(grammar=json_grammar({"enum": words}))
    texts = [
        json.loads(c.text)
        for c in llm.generate(["a"] * 24, [replace(params, seed=i) for i in range(24)])
    ]
    assert len(compiled) == 1
    assert set(texts) <= set(words) and len(set(texts)) > 1


def test_a_slow_grammars_sequences_leave_threads_for_other_grammars(llm, monkeypatch):
    slow_grammar, quick_grammar = (json_grammar({"const": word}) for word in ("slow", "quick"))
    entered, release, masks = threading.Event(), threading.Event(), GrammarMatcher.masks

    def held_up(guide, *arguments):
        if guide._request.params.grammar == slow_grammar:
            entered.set()
            release.wait(20)
        return masks(guide, *arguments)

    monkeypatch.setattr(GrammarMatcher, "masks", held_up)
    with ThreadPoolExecutor(2) as threads:
        slow = threads.submit(llm.generate, ["a"] * 40, SamplingParams(grammar=slow_grammar))
        try:
            assert entered.wait(60)
            quick = threads.submit(llm.generate, "a", SamplingParams(grammar=quick_grammar))
            assert quick.result(15)[0].text == '"quick"'
        finally:
            release.set()
        assert {completion.text for completion in slow.result(60)} == {'"slow"'}
