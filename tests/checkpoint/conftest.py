import json
import shutil
from functools import cache

import pytest
from safetensors.torch import load_file, save_file

from tests import tiny


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    return cache(lambda family: tiny.make_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def edited(saved, tmp_path):
    def edit(family="llama", tensors=lambda tensors: tensors, drop=(), **settings):
        folder = shutil.copytree(saved(family), tmp_path / "edited")
        config = json.loads((folder / "config.json").read_text()) | settings
        (folder / "config.json").write_text(
            json.dumps({k: v for k, v in config.items() if k not in drop})
        )
        save_file(
            tensors(load_file(saved(family) / "model.safetensors")), folder / "model.safetensors"
        )
        return folder

    return edit
