"""Templates and schemas that never end, and everyone else's requests meanwhile."""

import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from lora_serve.sandbox import grammars
from lora_serve.sandbox.sandbox import pack
from lora_serve.text.tokenizer import Tokenizer
from tests.api.scripted import ScriptedService, adapter
from tests.api.serving import serving, wait_until
from tests.sandbox import work
from tests.text import vocabularies

HELLO = [{"role": "user", "content": "hi"}]


def add_adapter(server, name, folder):
    info = server.service.adapters[name] = adapter(name, has_tokenizer=True)
    server.service.folders[info.digest] = folder


def num_unanswered(connections):
    return len(connections) - len(select.select(connections, [], [], 0)[0])


def children_are_idle():
    """Whether no process that descends from this one used the CPU in a tenth of a second."""
    try:
        children = psutil.Process().children(recursive=True)
        before = [child.cpu_times() for child in children]
        select.select([], [], [], 0.1)
        is_asleep = all(child.status() != psutil.STATUS_RUNNING for child in children)
        return is_asleep and before == [child.cpu_times() for child in children]
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_endless_templates_keep_no_other_model_waiting_and_end_with_their_clients(
    scripted, tmp_path
):
    endless = vocabularies.save_byte_level(tmp_path / "endless", vocabularies.ENDLESS)
    names = [f"endless-{number}" for number in range(40)]
    for name in names:
        add_adapter(scripted, name, endless)
    add_adapter(
        scripted,
        "good",
        vocabularies.save_byte_level(tmp_path / "good", "{{ messages[0].content }}"),
    )
    for model in (names[0], "good"):
        assert scripted.complete(model=model).is_success
    assert scripted.chat().is_success

    with ExitStack() as stack:
        connections = [
            stack.enter_context(scripted.send_raw(path, {"model": name, "messages": HELLO}))
            for name in names
            for path in ("/v1/chat/completions", "/tokenize")
        ]
        wait_until(lambda: not children_are_idle())
        assert all(scripted.chat(model=model).is_success for model in ("base", "poet", "good"))
        assert num_unanswered(connections) == len(connections)
    wait_until(children_are_idle, seconds=15)


@pytest.mark.slow
def test_every_chat_that_waits_for_an_endless_template_gets_a_4xx(scripted, tmp_path):
    add_adapter(scripted, "endless", vocabularies.save_byte_level(tmp_path, vocabularies.ENDLESS))
    with ThreadPoolExecutor(30) as threads:
        replies = list(threads.map(lambda _: scripted.chat(model="endless"), range(30)))
    assert {reply.status_code for reply in replies} == {400, 429}
    assert any("takes more than 3 s of CPU time" in reply.text for reply in replies)


def test_a_request_that_makes_the_base_template_slow_delays_no_ordinary_one(tmp_path):
    template = (
        "{% for i in range(rounds or 0) %}{% for j in range(rounds) %}{% endfor %}{% endfor %}fine"
    )
    tokenizer = Tokenizer(vocabularies.save_byte_level(tmp_path, template))
    hostile = {"model": "base", "messages": HELLO, "chat_template_kwargs": {"rounds": 99_999}}
    with serving(ScriptedService(tokenizer), tokenizer) as server:
        assert server.chat().is_success
        with server.send_raw("/v1/chat/completions", hostile) as connection:
            wait_until(lambda: not children_are_idle())
            assert server.chat().is_success
            assert num_unanswered([connection]) == 1


def test_slow_schemas_keep_no_other_schema_waiting(scripted, monkeypatch, tmp_path):
    def response_format(value):
        return {"type": "json_schema", "json_schema": {"schema": {"const": value}}}

    trials = []

    def pack_trial(function, grammar):
        trials.append(grammar)
        return pack(work.spin, tmp_path / "pid") if "slow" in grammar else pack(function, grammar)

    monkeypatch.setattr(grammars, "pack", pack_trial)
    with ExitStack() as stack:
        bodies = [
            {"model": "base", "prompt": "hi", "response_format": response_format(f"slow {i}")}
            for i in range(40)
        ]
        connections = [
            stack.enter_context(scripted.send_raw("/v1/completions", body)) for body in bodies
        ]
        wait_until(lambda: len(trials) == 40 and (tmp_path / "pid").exists())
        assert scripted.chat(response_format=response_format("quick")).is_success
        assert num_unanswered(connections) == len(connections)
    wait_until(children_are_idle, seconds=8)
