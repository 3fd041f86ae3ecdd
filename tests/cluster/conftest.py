import pytest

from tests.local import LocalLLM, greedy
from tests.tiny import make_adapter, make_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"), max_position_embeddings=4096)


@pytest.fixture(scope="session")
def sources(model, tmp_path_factory):
    """Six adapters of different ranks, to copy from."""
    return [
        make_adapter(tmp_path_factory.mktemp("source"), model, seed, r=2 + 3 * seed)
        for seed in range(6)
    ]


@pytest.fixture(scope="session")
def expected(model):
    """What the engine gives in this process, as `Server.bits` reports it."""
    engines = {}

    def bits(adapter, prompt=(1, 2, 3), max_tokens=4, shards=1, **params):
        if shards not in engines:
            engines[shards] = LocalLLM(model, shards)
        sampling = greedy(max_tokens, **params)
        (completion,) = engines[shards].generate([list(prompt)], sampling, adapter)
        return [(token.id, token.logprob) for token in completion.tokens]

    yield bits
    for llm in engines.values():
        llm.close()
