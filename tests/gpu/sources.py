"""What a shard's own process needs to open a saved model and its adapter store."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from lora_serve.adapters.storage.store import AdapterStore
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.checkpoint.weights import Checkpoint


class SavedModel(NamedTuple):
    folder: Path
    spec: ModelSpec
    store_location: str

    def __call__(self, device):
        return partial(Checkpoint, self.folder, self.spec), AdapterStore(self.store_location)
