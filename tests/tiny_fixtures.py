"""A tiny Llama and its adapters, as fixtures."""

import pytest

from tests.tiny import VARIANTS, make_adapter, make_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def lora(model, tmp_path_factory):
    """Makes an adapter for `model`, from a variant's name or from LoRA settings."""

    def make(variant=None, seed=0, **settings):
        folder = tmp_path_factory.mktemp("adapter")
        if variant:
            return VARIANTS[variant](folder, model, seed)
        return make_adapter(folder, model, seed, **settings)

    return make
