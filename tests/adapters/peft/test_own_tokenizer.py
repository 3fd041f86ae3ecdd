import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer, LlamaTokenizer

from lora_serve.adapters.peft import tokenizer_behaviour
from lora_serve.adapters.peft.tokenizer import own_tokenizer
from lora_serve.checkpoint.fingerprint import take_fingerprint
from lora_serve.text.tokenizer import Tokenizer
from tests import tiny
from tests.adapters.zoo import DROP, update_json

HELLO = [{"role": "user", "content": "hi"}]
TEMPLATE = "{{ messages[0].content }}!"
TOOL_TEMPLATE = "{{ tools[0].name }} <tool_call> {{ messages[0].content }}"
TOOL_FILE = "additional_chat_templates/tool_use.jinja"
TOOLS = [{"name": "tide"}]


def tokenizer_of(model, info):
    assert info.has_tokenizer
    return AutoTokenizer.from_pretrained(model.store.tokenizer_folder(info.digest))


def test_added_tokens_with_their_template_and_end_token(llama):
    folder = llama.adapter("larger_vocabulary")
    info = llama.add(folder)
    saved, served = AutoTokenizer.from_pretrained(folder), tokenizer_of(llama, info)
    assert served.apply_chat_template(HELLO) == saved.apply_chat_template(HELLO)
    assert served.encode("<|think|>") == [261]
    assert (info.vocab_size, info.eos_token_ids) == (263, (259,))


def test_the_base_tokenizer_as_a_trainer_saves_it_again_is_no_difference(llama):
    folder = llama.edited(files={"added_tokens.json": {"<|end|>": tiny.END_TOKEN}})
    tokenizer = AutoTokenizer.from_pretrained(
        llama.folder, padding_side="left", model_max_length=64
    )
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer(["a", "bb"], padding=True, truncation=True)
    tokenizer.save_pretrained(folder)
    assert (folder / "tokenizer.json").read_bytes() != (
        llama.folder / "tokenizer.json"
    ).read_bytes()
    assert llama.add(folder) == llama.add(llama.adapter("plain"))


def test_added_tokens_that_repeat_the_base(llama):
    folder = llama.edited(
        files={"added_tokens.json": {"<|end|>": tiny.END_TOKEN, "<|pad|>": tiny.PAD_TOKEN}}
    )
    assert llama.add(folder) == llama.add(llama.adapter("plain"))


def test_added_tokens_alone_extend_the_base_tokenizer(llama):
    folder = llama.edited("larger_vocabulary_lora", files={"added_tokens.json": {"<new>": 259}})
    assert tokenizer_of(llama, llama.add(folder)).encode("a<new><|end|>") == [
        97,
        259,
        tiny.END_TOKEN,
    ]


def test_a_template_in_either_file_is_the_same_adapter(llama):
    info = llama.add(llama.edited(files={"chat_template.jinja": TEMPLATE}))
    assert info == llama.add(
        llama.edited(files={"tokenizer_config.json": {"chat_template": TEMPLATE}})
    )
    assert info.digest != llama.add(llama.adapter("plain")).digest
    tokenizer = tokenizer_of(llama, info)
    assert tokenizer.apply_chat_template(HELLO, tokenize=False) == "hi!"
    assert (tokenizer.eos_token_id, info.eos_token_ids) == (tiny.END_TOKEN, ())


def test_a_tokenizer_without_a_template_keeps_the_base_one(llama):
    info = llama.add(llama.edited("larger_vocabulary", files={"chat_template.jinja": DROP}))
    assert tokenizer_of(llama, info).chat_template == tiny.CHAT_TEMPLATE


@pytest.mark.parametrize(
    "files",
    [
        {
            "generation_config.json": {
                "eos_token_id": [tiny.END_TOKEN, tiny.PAD_TOKEN],
                "temperature": 0.1,
            }
        },
        {"special_tokens_map.json": {"eos_token": {"content": "<|pad|>", "lstrip": False}}},
        {"tokenizer_config.json": {"eos_token": "<|pad|>"}},
    ],
)
def test_another_end_token_changes_the_digest(llama, files):
    info = llama.add(llama.edited(files=files))
    assert info.eos_token_ids == (tiny.PAD_TOKEN,)
    assert info.digest != llama.add(llama.adapter("plain")).digest


def test_an_added_padding_token_needs_no_row(llama):
    info = llama.add(llama.edited(files={"tokenizer_config.json": {"pad_token": "[PAD]"}}))
    assert info.vocab_size == tiny.VOCAB_SIZE


def test_no_code_or_pointer_is_kept(llama):
    config = {
        "auto_map": {"AutoTokenizer": ["mine.Mine", None]},
        "vocab_file": "../x",
        "chat_template": "x",
    }
    info = llama.add(
        llama.edited(files={"tokenizer_config.json": config, "mine.py": "raise SystemExit"})
    )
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
        ({TOOL_FILE: "{% if"}, "'tool_use': .*line 1"),
        ({TOOL_FILE: " "}, "tool_use.jinja is empty"),
        ({f"additional_chat_templates/{n}.jinja": "x" for n in range(17)}, "more than 16"),
        ({"added_tokens.json": {"<new>": 300}}, "'<new>' the id 300"),
        ({"tokenizer_config.json": {"eos_token": "<|stop|>"}}, "token 259.*save_embedding_layers"),
        ({"generation_config.json": {"eos_token_id": 259}}, "token 259"),
        ({"generation_config.json": {"eos_token_id": "2"}}, "eos_token_id"),
    ],
)
def test_broken_tokenizer_files_are_refused(llama, files, reason):
    llama.assert_refuses(llama.edited(files=files), reason)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chat_template.jinja", TOOL_FILE])
def test_a_template_that_never_finishes_compiling_is_refused(llama, name):
    llama.assert_refuses(
        llama.edited(files={name: "{{ 9**999999999 }}"}), "compiling its chat template"
    )


def saved_with(model, original="plain", **attributes):
    """An adapter with the base's tokenizer saved into it, after these changes."""
    folder = model.edited(original)
    tokenizer = AutoTokenizer.from_pretrained(model.folder)
    for name, value in attributes.items():
        setattr(tokenizer, name, value)
    tokenizer.save_pretrained(folder)
    return folder


def rendered(tokenizer):
    return [
        tokenizer.apply_chat_template(HELLO, tools=tools, tokenize=False) for tools in (None, TOOLS)
    ]


def test_named_templates_are_kept(llama):
    folder = saved_with(llama, chat_template={"default": TEMPLATE, "tool_use": TOOL_TEMPLATE})
    info = llama.add(folder)
    assert rendered(tokenizer_of(llama, info)) == rendered(AutoTokenizer.from_pretrained(folder))
    assert rendered(tokenizer_of(llama, info)) == ["hi!", "tide <tool_call> hi"]
    assert llama.add(llama.edited(folder, files={TOOL_FILE: "another"})).digest != info.digest


def test_the_signature_does_not_depend_on_the_order_in_which_templates_are_listed(
    tmp_path, monkeypatch
):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = {name: name for name in ("default", "a", "b", "c")}
    tokenizer.save_pretrained(tmp_path)
    first, _ = tokenizer_behaviour._load(tmp_path)
    glob = Path.glob
    monkeypatch.setattr(Path, "glob", lambda *arguments: reversed(list(glob(*arguments))))
    assert tokenizer_behaviour._load(tmp_path)[0] == first


def with_normaliser(model, *replacements):
    description = json.loads((model.folder / "tokenizer.json").read_bytes())
    steps = [
        {"type": "Replace", "pattern": {"Regex": old}, "content": new} for old, new in replacements
    ]
    description["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return model.edited(files={"tokenizer.json": description})


@pytest.mark.slow
def test_a_tokenizer_that_cannot_encode_one_line_is_refused(llama):
    llama.assert_refuses(with_normaliser(llama, (r"(.+)+\d\d\d\d$", "x")), "do not load: Panic")
    llama.assert_refuses(
        with_normaliser(llama, *[(".", "x" * 4000)] * 4), "loading its tokenizer .* memory"
    )
    assert llama.add(with_normaliser(llama, ("a", "b"))).has_tokenizer


def add_tool_template(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": TOOL_TEMPLATE}
    tokenizer.save_pretrained(folder)


def test_the_bases_named_templates_go_with_its_default(zoo):
    model = zoo("llama", edit_base=add_tool_template)
    assert model.add(saved_with(model)) == model.add(model.adapter("plain"))
    grown = model.edited("larger_vocabulary_lora", files={"added_tokens.json": {"<new>": 259}})
    assert rendered(tokenizer_of(model, model.add(grown))) == ["hi!", "tide <tool_call> hi"]
    own_tools = model.edited(files={TOOL_FILE: "own"})
    assert rendered(tokenizer_of(model, model.add(own_tools))) == ["hi!", "own"]
    own_default = model.edited(files={"chat_template.jinja": "own"})
    assert rendered(tokenizer_of(model, model.add(own_default))) == ["own", "own"]


def use_old_files(folder):
    """As transformers 4 saved a tokenizer."""
    (folder / "chat_template.jinja").unlink()
    update_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    (folder / "special_tokens_map.json").write_text(
        '{"bos_token": "<|start|>", "eos_token": "<|end|>"}'
    )


def test_the_adapters_choices_outrank_the_bases_older_files(zoo):
    model = zoo("llama", edit_base=use_old_files)
    assert rendered(tokenizer_of(model, model.add(model.edited(files={TOOL_FILE: "own"})))) == [
        "hi!",
        "own",
    ]
    config = {"bos_token": "<|pad|>", "chat_template": "{{ bos_token }}"}
    info = model.add(model.edited(files={"tokenizer_config.json": config}))
    assert rendered(tokenizer_of(model, info))[0] == "<|pad|>"


def served_ids(model, folder, text):
    info = model.add(folder)
    return Tokenizer(
        model.store.tokenizer_folder(info.digest) if info.has_tokenizer else model.folder
    ).encode(text)


@pytest.mark.parametrize(
    "options",
    [
        {"add_bos_token": True},
        {"add_eos_token": True},
        {"split_special_tokens": True},
        {"extra_special_tokens": ["<b>"]},
        {"extra_special_tokens": {"image_token": "<b>"}},
    ],
    ids=str,
)
def test_options_that_change_the_tokens(llama, options):
    folder = llama.edited("larger_vocabulary_lora")
    AutoTokenizer.from_pretrained(llama.folder, **options).save_pretrained(folder)
    text = "a<|pad|><b>"
    expected = AutoTokenizer.from_pretrained(folder).encode(text)
    assert served_ids(llama, folder, text) == expected != tiny.make_tokenizer().encode(text)


def use_sentencepiece(folder):
    """With settings that all differ from transformers' defaults."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "<", ">"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    LlamaTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    settings = {"add_prefix_space": False, "legacy": True, "extra_special_tokens": ["<b>"]}
    update_json(folder / "tokenizer_config.json", **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"add_prefix_space": DROP},
        {"add_prefix_space": True, "legacy": DROP},
        {"extra_special_tokens": DROP},
        {"extra_special_tokens": DROP, "additional_special_tokens": ["<a>"]},
    ],
    ids=",".join,
)
def test_a_whole_tokenizer_does_not_inherit_what_it_leaves_out(zoo, settings):
    model = zoo("llama", edit_base=use_sentencepiece)
    names = "tokenizer.json", "tokenizer_config.json"
    folder = model.edited(files={name: (model.folder / name).read_bytes() for name in names})
    update_json(folder / "tokenizer_config.json", **settings)
    text = "a</s>b<b><a>"
    expected = AutoTokenizer.from_pretrained(folder).encode(text)
    assert served_ids(model, folder, text) == expected != Tokenizer(model.folder).encode(text)


def test_a_start_token_needs_a_row(llama):
    folder = llama.edited()
    AutoTokenizer.from_pretrained(
        llama.folder, bos_token="<go>", add_bos_token=True
    ).save_pretrained(folder)
    llama.assert_refuses(folder, "token 259")


@pytest.mark.slow
def test_the_real_tokenizer_saved_again_in_old_and_new_files(real_model, tmp_path):
    AutoTokenizer.from_pretrained(real_model).save_pretrained(tmp_path)
    assert (
        own_tokenizer({path.name: path.read_bytes() for path in tmp_path.iterdir()}, real_model)
        is None
    )
    vocabulary = json.dumps(json.loads((real_model / "vocab.json").read_bytes()), indent=1).encode()
    slow = {
        name: (real_model / name).read_bytes() for name in ("merges.txt", "tokenizer_config.json")
    }
    assert own_tokenizer(slow | {"vocab.json": vocabulary}, real_model) is None


def test_a_byte_order_mark_is_no_part_of_a_template(llama):
    template = "é{{ messages[0].content }}"
    marked = llama.edited(files={"chat_template.jinja": template.encode("utf-8-sig")})
    assert llama.add(marked) == llama.add(llama.edited(files={"chat_template.jinja": template}))


def with_processor_template(folder):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "<base>"}))


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_counts_only_on_a_vision_model(zoo, llama, name):
    wrapper = zoo("mistral3", edit_base=with_processor_template)
    same = wrapper.edited(files={name: {"chat_template": "<base>"}})
    assert wrapper.add(same) == wrapper.add(wrapper.adapter("plain"))

    files = {name: {"chat_template": "<own>"}, "chat_template.jinja": "<tokenizer's>"}
    info = wrapper.add(wrapper.edited(files=files))
    own = Tokenizer(wrapper.folder).of_adapter(wrapper.store.tokenizer_folder(info.digest))
    assert own.chat_template() == "<own>"
    assert llama.add(llama.edited(files={name: files[name]})) == llama.add(llama.adapter("plain"))


def test_an_adapters_tokenizer_inherits_the_template_of_the_bases_processor(zoo):
    wrapper = zoo("mistral3", edit_base=with_processor_template)
    info = wrapper.add(wrapper.edited(files={"tokenizer_config.json": {"eos_token": "<|pad|>"}}))
    own = Tokenizer(wrapper.folder).of_adapter(wrapper.store.tokenizer_folder(info.digest))
    assert own.chat_template() == "<base>"


@pytest.mark.parametrize(("family", "is_counted"), [("mistral3", True), ("llama", False)])
def test_a_processors_template_is_in_the_fingerprint_of_a_vision_model(zoo, family, is_counted):
    models = zoo(family), zoo(family, edit_base=with_processor_template)
    hashes = {take_fingerprint(model.folder, model.base.spec).tokenizer for model in models}
    assert len(hashes) == 1 + is_counted
