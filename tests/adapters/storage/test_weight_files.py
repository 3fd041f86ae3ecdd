"""What reading weights costs, and that our reader accepts no more than the format's own."""

import json
import random
import tracemalloc

import pytest
import safetensors
import torch
from safetensors.torch import load, save

from lora_serve.adapters.storage.files import read_consistently
from lora_serve.adapters.storage.weight_files import read_weights
from lora_serve.errors import AdapterError
from tests.adapters.zoo import DROP, PREFIX, WEIGHTS, Q

LAST = f"{PREFIX}model.layers.1.self_attn.v_proj"


@pytest.fixture(scope="module")
def large(llama):
    return llama.make(r=1024)


def peak_memory(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_an_accepted_adapter_is_held_once(llama, large):
    size = (large / WEIGHTS).stat().st_size
    assert size < peak_memory(lambda: llama.add(large)) < 1.2 * size


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"tensors": {f"{LAST}.lora_B.weight": DROP}}, "is missing"),
        ({"tensors": {f"{LAST}.lora_A.weight": torch.ones(1024, 64)}}, "another model"),
        ({"rename": lambda key: key.replace("layers.1", "layers.2")}, "not a module"),
        ({"r": 8}, "rank"),
        ({"files": {"generation_config.json": "["}}, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_reads_no_tensor(llama, large, change, reason):
    folder = llama.edited(large, **change)
    assert (
        peak_memory(lambda: llama.assert_refuses(folder, reason))
        < 0.1 * (folder / WEIGHTS).stat().st_size
    )


def test_a_pickle_of_views_and_scalars(tmp_path):
    whole = torch.arange(24.0).view(4, 6)
    tensors = {
        "rows": whole[1:3],
        "columns": whole[:, 2:],
        "one": whole[2:3, 3],
        "scalar": whole[3, 3],
    }
    torch.save(tensors, tmp_path / "adapter_model.bin")
    read = read_consistently(tmp_path, lambda files: read_weights(files, "adapter_model.bin"))
    assert all(torch.equal(read[key].tensor(), tensor) for key, tensor in tensors.items())


def test_mutated_headers_are_read_as_safetensors_reads_them(tmp_path):
    rng = random.Random(0)
    data = save(
        {Q: torch.arange(6.0).view(2, 3), "b": torch.arange(4.0).half(), "c": torch.ones(1)}
    )
    length = int.from_bytes(data[:8], "little")
    odd_values = [
        None,
        -1,
        0,
        1,
        2,
        3,
        4,
        24,
        28,
        2.0,
        True,
        "F16",
        "BF16",
        "F32",
        [],
        [6],
        [3, 2],
        {},
        1 << 70,
    ]
    outcomes = set()
    for _ in range(400):
        header = json.loads(data[8 : 8 + length])
        entry = header[rng.choice(sorted(header))]
        field = rng.choice(sorted(entry))
        if field == "dtype" or rng.random() < 0.3:
            entry[field] = rng.choice(odd_values)
        else:
            entry[field][rng.randrange(len(entry[field]))] = rng.choice(odd_values)
        text = json.dumps(header).encode()
        mutated = len(text).to_bytes(8, "little") + text + data[8 + length :]
        (tmp_path / WEIGHTS).write_bytes(mutated)
        try:
            expected = load(mutated)
        except safetensors.SafetensorError:
            with pytest.raises(AdapterError, match=WEIGHTS):
                read_consistently(tmp_path, read_tensors)
            outcomes.add("refused")
        else:
            torch.testing.assert_close(
                read_consistently(tmp_path, read_tensors), expected, atol=0, rtol=0
            )
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


def read_tensors(files):
    return {key: raw.tensor() for key, raw in read_weights(files, WEIGHTS).items()}
