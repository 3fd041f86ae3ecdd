import json

import pytest
from transformers import AutoTokenizer

from lora_serve.adapters.tokenizer import own_tokenizer
from tests import tiny
from tests.adapters.zoo import DROP

HELLO = [{"role": "user", "content": "hi"}]
TEMPLATE = "{{ messages[0].content }}!"


def tokenizer_of(model, info):
    assert info.has_tokenizer
    return AutoTokenizer.from_pretrained(model.store.tokenizer_folder(info.digest))


def test_added_tokens_with_their_template_and_end_token(llama):
    folder = llama.adapter("larger_vocabulary")
    info = llama.add(folder)
    saved, served = AutoTokenizer.from_pretrained(folder), tokenizer_of(llama, info)
    assert served.apply_chat_template(HELLO) == saved.apply_chat_template(HELLO)
    assert served.encode("<|think|>") == [261]
    assert (info.vocab_size, info.end_tokens) == (263, (259,))


def test_the_base_tokenizer_as_a_trainer_saves_it_again_is_no_difference(llama):
    folder = llama.edited(files={"added_tokens.json": {"<|end|>": tiny.END_TOKEN}})
    tokenizer = AutoTokenizer.from_pretrained(llama.folder, padding_side="left", model_max_length=64)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer(["a", "bb"], padding=True, truncation=True)
    tokenizer.save_pretrained(folder)
    assert (folder / "tokenizer.json").read_bytes() != (llama.folder / "tokenizer.json").read_bytes()
    assert llama.add(folder) == llama.add(llama.adapter("plain"))


def test_added_tokens_that_repeat_the_base(llama):
    folder = llama.edited(files={"added_tokens.json": {"<|end|>": tiny.END_TOKEN, "<|pad|>": tiny.PAD_TOKEN}})
    assert llama.add(folder) == llama.add(llama.adapter("plain"))


def test_added_tokens_alone_extend_the_base_tokenizer(llama):
    folder = llama.edited("larger_vocabulary_lora", files={"added_tokens.json": {"<new>": 259}})
    assert tokenizer_of(llama, llama.add(folder)).encode("a<new><|end|>") == [97, 259, tiny.END_TOKEN]


def test_a_template_in_either_file_is_the_same_adapter(llama):
    info = llama.add(llama.edited(files={"chat_template.jinja": TEMPLATE}))
    assert info == llama.add(llama.edited(files={"tokenizer_config.json": {"chat_template": TEMPLATE}}))
    assert info.digest != llama.add(llama.adapter("plain")).digest
    tokenizer = tokenizer_of(llama, info)
    assert tokenizer.apply_chat_template(HELLO, tokenize=False) == "hi!"
    assert (tokenizer.eos_token_id, info.end_tokens) == (tiny.END_TOKEN, ())


def test_a_tokenizer_without_a_template_keeps_the_base_one(llama):
    info = llama.add(llama.edited("larger_vocabulary", files={"chat_template.jinja": DROP}))
    assert tokenizer_of(llama, info).chat_template == tiny.CHAT_TEMPLATE


@pytest.mark.parametrize(
    "files",
    [
        {"generation_config.json": {"eos_token_id": [tiny.END_TOKEN, tiny.PAD_TOKEN], "temperature": 0.1}},
        {"special_tokens_map.json": {"eos_token": {"content": "<|pad|>", "lstrip": False}}},
        {"tokenizer_config.json": {"eos_token": "<|pad|>"}},
    ],
)
def test_another_end_token_changes_the_digest(llama, files):
    info = llama.add(llama.edited(files=files))
    assert info.end_tokens == (tiny.PAD_TOKEN,)
    assert info.digest != llama.add(llama.adapter("plain")).digest


def test_an_added_padding_token_needs_no_row(llama):
    info = llama.add(llama.edited(files={"tokenizer_config.json": {"pad_token": "[PAD]"}}))
    assert info.vocab_size == tiny.VOCAB_SIZE


def test_no_code_or_pointer_is_kept(llama):
    config = {"auto_map": {"AutoTokenizer": ["mine.Mine", None]}, "vocab_file": "../x", "chat_template": "x"}
    info = llama.add(llama.edited(files={"tokenizer_config.json": config, "mine.py": "raise SystemExit"}))
    folder = llama.store.tokenizer_folder(info.digest)
    assert not list(folder.glob("*.py"))
    assert json.loads((folder / "tokenizer_config.json").read_text()).keys() & config.keys() == {
        "chat_template"
    }


def test_adapters_with_one_tokenizer_share_its_folder(llama):
    first, second = (llama.add(llama.adapter("larger_vocabulary", seed)) for seed in (0, 1))
    assert first.digest != second.digest
    assert llama.store.tokenizer_folder(first.digest) == llama.store.tokenizer_folder(second.digest)


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"tokenizer.json": "{"}, "tokenizer files do not load"),
        ({"tokenizer.json": "version https://git-lfs.github.com/spec/v1\n"}, "Git LFS"),
        ({"tokenizer_config.json": "[1]"}, "tokenizer_config.json"),
        ({"chat_template.jinja": ""}, "empty"),
        ({"chat_template.jinja": "{% for m in messages %}"}, "chat template.*line 1"),
        ({"added_tokens.json": {"<new>": 300}}, "'<new>' the id 300"),
        ({"tokenizer_config.json": {"eos_token": "<|stop|>"}}, "token 259.*save_embedding_layers"),
        ({"generation_config.json": {"eos_token_id": 259}}, "token 259"),
        ({"generation_config.json": {"eos_token_id": "2"}}, "eos_token_id"),
    ],
)
def test_broken_tokenizer_files_are_refused(llama, files, reason):
    llama.assert_refuses(llama.edited(files=files), reason)


def test_the_real_tokenizer_saved_again_in_old_and_new_files(real_model, tmp_path):
    AutoTokenizer.from_pretrained(real_model).save_pretrained(tmp_path)
    assert own_tokenizer({path.name: path.read_bytes() for path in tmp_path.iterdir()}, real_model) is None
    vocabulary = json.dumps(json.loads((real_model / "vocab.json").read_bytes()), indent=1).encode()
    slow = {name: (real_model / name).read_bytes() for name in ("merges.txt", "tokenizer_config.json")}
    assert own_tokenizer(slow | {"vocab.json": vocabulary}, real_model) is None
