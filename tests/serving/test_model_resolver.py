"""How often an adapter's own tokenizer is loaded."""

import asyncio
from pathlib import Path

import pytest

from lora_serve.errors import AdapterError
from lora_serve.serving import model_resolver
from lora_serve.serving.inputs import RequestInfo
from lora_serve.serving.model_resolver import ModelResolver
from tests.api.scripted import adapter


class CountingTokenizer:
    """A base tokenizer that notes which folders it is asked to load."""

    def __init__(self):
        self.loaded = []

    async def of_adapter_async(self, folder):
        self.loaded.append(folder.name)
        await asyncio.sleep(0)
        if folder.name == "broken":
            raise AdapterError("cannot read the tokenizer")
        return folder.name


@pytest.fixture
def base(service):
    for name in ("a", "b", "c", "broken"):
        service.adapters[name] = adapter(name, has_tokenizer=True)
        service.folders[service.adapters[name].digest] = Path(name)
    return CountingTokenizer()


def resolve_at_once(resolver, *names):
    async def resolve():
        lookups = [resolver.resolve(name, RequestInfo("id", False)) for name in names]
        return await asyncio.gather(*lookups, return_exceptions=True)

    return asyncio.run(resolve())


def test_a_burst_of_requests_loads_each_tokenizer_once(service, base):
    models = resolve_at_once(ModelResolver(service, base, "base"), "a", "b", "a", "a")
    assert [model.tokenizer for model in models] == ["a", "b", "a", "a"]
    assert base.loaded == ["a", "b"]


def test_a_burst_shares_a_failure_and_a_later_request_tries_again(service, base):
    resolver = ModelResolver(service, base, "base")
    failures = resolve_at_once(resolver, "broken", "broken")
    assert [type(failure) for failure in failures] == [AdapterError, AdapterError]
    assert base.loaded == ["broken"]
    resolve_at_once(resolver, "broken")
    assert base.loaded == ["broken", "broken"]


def test_the_tokenizer_that_was_used_longest_ago_is_dropped(service, base, monkeypatch):
    monkeypatch.setattr(model_resolver, "_NUM_KEPT_TOKENIZERS", 2)
    resolver = ModelResolver(service, base, "base")
    for name in "abacab":
        resolve_at_once(resolver, name)
    assert base.loaded == ["a", "b", "c", "b"]
