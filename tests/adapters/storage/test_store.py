import hashlib
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file

from lora_serve.adapters import reader
from lora_serve.adapters.canonical import tensors_of
from lora_serve.adapters.storage import files
from lora_serve.adapters.storage.filesystem import Storage
from lora_serve.adapters.storage.store import AdapterStore
from lora_serve.errors import AdapterError, ConfigError, UnavailableError
from tests.adapters.zoo import CONFIG, WEIGHTS, Q


@pytest.fixture(params=["folder", "s3"])
def location(request, tmp_path):
    return (
        str(tmp_path / "state" / "a::b")
        if request.param == "folder"
        else request.getfixturevalue("bucket")
    )


def test_storage_round_trip(location):
    writer, reader = Storage(location), Storage(location)
    assert (reader.read("a"), reader.names()) == (None, set())
    writer.write("a", b"first")
    assert reader.read("a") == b"first"
    writer.write("a", b"second, and longer")
    assert reader.read("a") == b"second, and longer"
    assert reader.names() == {"a"}
    writer.remove("a")
    writer.remove("a")
    assert (reader.read("a"), reader.names()) == (None, set())


def test_a_write_is_synced_before_it_shows_and_its_name_after(tmp_path, monkeypatch):
    storage, seen = Storage(str(tmp_path)), []
    storage.write("a", b"old")
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append(storage.read("a")))
    storage.write("a", b"new")
    assert seen == [b"old", b"new"]


def test_a_failed_write_keeps_the_old_bytes(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    storage = Storage(str(tmp_path))
    storage.write("a", b"old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(UnavailableError, match="No space"):
        storage.write("a", b"new")
    assert (storage.read("a"), os.listdir(tmp_path)) == (b"old", ["a"])


def test_what_a_crashed_write_left_is_cleared_once_old(tmp_path):
    (tmp_path / ".running.partial").touch()
    (tmp_path / ".crashed.partial").touch()
    os.utime(tmp_path / ".crashed.partial", (0, 0))
    assert Storage(str(tmp_path)).names() == set()
    assert os.listdir(tmp_path) == [".running.partial"]


def test_a_copy_outlives_its_source_and_serves_other_processes(llama, location):
    folder = llama.edited("larger_vocabulary")
    info = AdapterStore(location).add(folder, llama.base, llama.folder)
    expected = llama.store.load(llama.add(folder), llama.base)
    shutil.rmtree(folder)
    other = AdapterStore(location)
    assert all(map(torch.equal, tensors_of(other.load(info, llama.base)), tensors_of(expected)))
    assert "<|turn|>" in (other.tokenizer_folder(info.digest) / "chat_template.jinja").read_text()
    assert list(other.digests()) == [info.digest]
    other.remove(info.digest)
    assert list(Storage(location).names()) == ["store.json"]
    with pytest.raises(AdapterError, match="no longer holds"):
        other.load(info, llama.base)


def test_another_format_is_refused(location):
    Storage(location).write("store.json", b'{"format": 2}')
    with pytest.raises(ConfigError, match="reads format 1"):
        AdapterStore(location)


def test_a_copy_is_a_safetensors_file_named_by_its_hash(llama):
    path = llama.root / "store" / f"{llama.add(llama.adapter('plain')).digest}.safetensors"
    assert hashlib.sha256(path.read_bytes()).hexdigest() == path.stem
    key = "model.layers.0.self_attn.q_proj.lora_A"
    assert torch.equal(load_file(path)[key], llama.tensors()[f"{Q}.lora_A.weight"])


def test_the_digest_covers_each_value_and_setting(llama):
    nudged = llama.tensors()[f"{Q}.lora_B.weight"]
    nudged[3, 1] = torch.nextafter(nudged[3, 1], torch.tensor(9.0))
    folders = [
        llama.adapter("plain"),
        llama.edited(tensors={f"{Q}.lora_B.weight": nudged}),
        llama.edited(lora_alpha=7),
        llama.edited(use_rslora=True),
        llama.edited(alpha_pattern={"1.mlp.up_proj": 7}),
        llama.adapter("trainable_tokens"),
        llama.edited("trainable_tokens", trainable_token_indices=[3, 101, 32]),
    ]
    assert len({llama.add(folder).digest for folder in folders}) == len(folders)


def test_adding_again_makes_a_copy_young_and_mends_a_cut_one(llama):
    info = llama.add(llama.adapter("plain"))
    path = llama.root / "store" / f"{info.digest}.safetensors"
    os.utime(path, (0, 0))
    llama.add(llama.adapter("plain"))
    assert path.stat().st_mtime > time.time() - 60
    os.truncate(path, 5000)
    with pytest.raises(AdapterError, match="the store's"):
        llama.store.load(info, llama.base)
    assert llama.store.load(llama.add(llama.adapter("plain")), llama.base).updates


def flip_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def test_a_flipped_bit_in_the_tensors_is_refused_and_a_second_load_repairs_it(llama, location):
    store = AdapterStore(location)
    storage = Storage(location)
    info = store.add(llama.adapter("plain"), llama.base, llama.folder)
    name = f"{info.digest}.safetensors"
    good = storage.read(name)
    storage.write(name, good[:-1] + bytes([good[-1] ^ 1]))
    with pytest.raises(AdapterError, match="is damaged; load the adapter again"):
        store.load(info, llama.base)
    store.add(llama.adapter("plain"), llama.base, llama.folder)
    assert storage.read(name) == good


@pytest.mark.parametrize("is_sealed", [True, False])
def test_no_flipped_bit_in_a_stored_tokenizer_changes_its_files(llama, tmp_path, is_sealed):
    def unpacked():
        folder = store.tokenizer_folder(digest)
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}

    store = AdapterStore(str(tmp_path))
    digest = store.add(llama.adapter("larger_vocabulary"), llama.base, llama.folder).digest
    path = tmp_path / f"{digest}.tokenizer.zip"
    expected = unpacked()
    if not is_sealed:
        path.write_bytes(path.read_bytes()[:-66] + bytes(2))
    assert unpacked() == expected

    size = path.stat().st_size
    num_served = 0
    positions = [*range(0, size - 400, 97), *range(size - 400, size)]  # the index is at the end
    for position in positions:
        flip_bit(path, position)
        with suppress(AdapterError):
            assert unpacked() == expected
            num_served += 1
        flip_bit(path, position)
    assert num_served <= (0 if is_sealed else len(positions) // 2)


def test_another_adapters_tokenizer_is_refused(llama, tmp_path):
    store = AdapterStore(str(tmp_path))
    folders = [llama.edited(files={"chat_template.jinja": text}) for text in (b"one", b"two")]
    one, two = (store.add(folder, llama.base, llama.folder).digest for folder in folders)
    shutil.copy(tmp_path / f"{one}.tokenizer.zip", tmp_path / f"{two}.tokenizer.zip")
    with pytest.raises(AdapterError, match="damaged"):
        store.tokenizer_folder(two)


def test_a_refused_adapter_leaves_nothing(llama, tmp_path):
    store = AdapterStore(str(tmp_path))
    with pytest.raises(AdapterError):
        store.add(llama.edited("larger_vocabulary", r=5), llama.base, llama.folder)
    assert os.listdir(tmp_path) == ["store.json"]


def test_threads_adding_and_loading_the_same_adapters(llama, tmp_path):
    store = AdapterStore(str(tmp_path))

    def use(folder):
        info = store.add(folder, llama.base, llama.folder)
        assert store.load(info, llama.base).updates
        assert (
            not info.has_tokenizer
            or (store.tokenizer_folder(info.digest) / "tokenizer.json").exists()
        )
        return info.digest

    folders = [llama.adapter(name) for name in ("plain", "larger_vocabulary")] * 8
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(use, folders)) == store.digests()


def test_a_folder_overwritten_between_its_config_and_its_weights_is_read_again(llama, monkeypatch):
    folder, newer = llama.edited(), llama.edited(llama.adapter("plain", 1), lora_alpha=9)
    expected, pending, read_weights = llama.add(newer), [newer], reader.read_weights

    def overwrite_first(*arguments):
        if pending:
            shutil.copytree(pending.pop(), folder, dirs_exist_ok=True)
        return read_weights(*arguments)

    monkeypatch.setattr(reader, "read_weights", overwrite_first)
    assert llama.add(folder) == expected


def test_a_save_that_has_just_begun_is_waited_for(llama, monkeypatch):
    monkeypatch.setattr(files, "_SETTLE_SECONDS", 0.5)
    newer = llama.edited(llama.adapter("plain", 1), lora_alpha=9)
    folder = llama.edited(files={WEIGHTS: (newer / WEIGHTS).read_bytes()})
    writer = threading.Timer(0.05, shutil.copy, (newer / CONFIG, folder))
    writer.start()
    assert llama.add(folder) == llama.add(newer)
    writer.join()


def test_a_folder_that_never_rests_is_refused(llama, monkeypatch):
    folder, read_weights = llama.edited(), reader.read_weights

    def append_first(*arguments):
        with open(folder / CONFIG, "a") as file:
            file.write(" ")
        return read_weights(*arguments)

    monkeypatch.setattr(reader, "read_weights", append_first)
    llama.assert_refuses(folder, "keep changing")


def test_imports_stay_light():
    script = """
import sys
from lora_serve.adapters.storage import fetch
from lora_serve.adapters.storage import filesystem
from lora_serve.adapters.storage import stored_files
from lora_serve.adapters import sums
assert "torch" not in sys.modules
from lora_serve.adapters.storage import store
assert not {"transformers", "peft"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
