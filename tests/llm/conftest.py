import pytest
from safetensors.torch import load_file, save_file

from tests.tiny import make_medusa
from tests.tiny_fixtures import lora, model

__all__ = ["lora", "model"]


@pytest.fixture
def make_zero_drafter():
    """Saves Medusa heads that always draft token 0, so a bias on it decides who is right."""

    def make(folder, model_folder, heads):
        make_medusa(folder, model_folder, version=1, heads=heads)
        file = folder / "medusa_lm_head.safetensors"
        save_file({name: 0 * tensor for name, tensor in load_file(file).items()}, file)
        return folder

    return make
