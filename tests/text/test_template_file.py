"""`--chat-template FILE`: reading it, and which models get it."""

import asyncio

import pytest

from lora_serve.errors import ConfigError
from lora_serve.serving.chat_renderer import ChatRenderer, ParserNames
from lora_serve.text.calls import formats
from lora_serve.text.chat_template import Conversation
from lora_serve.text.template_file import read_chat_template
from lora_serve.text.tokenizer import Tokenizer
from tests.text.vocabularies import CHATML, LLAMA_3, save_byte_level

TEMPLATE = "{% for m in messages %}\n{{ m.role }} é: {{ m.content }}\n{% endfor %}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_is_read_however_it_was_saved(tmp_path, encoding, newline):
    file = tmp_path / "my template.jinja"
    file.write_text(TEMPLATE, encoding=encoding, newline=newline)
    assert read_chat_template(str(file)) == TEMPLATE


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("missing.jinja", None, "cannot read .* No such file"),
        (CHATML, None, "must be a file's path"),
        ("a.jinja", TEMPLATE.encode("utf-16"), "is not UTF-8"),
        ("a.jinja", b"\n", "prints no message"),
        ("a.jinja", b"{{ a }}\n{% if %}", "broken at line 2"),
        ("chat_template.json", b'{"chat_template": "{{ messages }}"}', "is JSON"),
    ],
    ids=["missing", "inline", "utf-16", "empty", "broken", "json"],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, data, reason):
    if data:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(ConfigError, match=f"^chat_template.*{reason}"):
        read_chat_template(str(tmp_path / name))


def test_the_settings_apply_to_adapters_without_a_template_of_their_own(tmp_path):
    saved = {"default": CHATML, "tool_use": f"!{CHATML}"}
    base = Tokenizer(save_byte_level(tmp_path / "base", saved)).with_chat_template(TEMPLATE)
    with_a_token = base.of_adapter(save_byte_level(tmp_path / "token", saved, ["<turn>"]))
    with_a_template = base.of_adapter(save_byte_level(tmp_path / "template", LLAMA_3))
    chat = Conversation([{"role": "user", "content": "hi"}], [{"function": {"name": "now"}}])
    for tokenizer, template, call_format in [
        (base, TEMPLATE, formats.HERMES),
        (with_a_token, TEMPLATE, formats.HERMES),
        (with_a_template, LLAMA_3, formats.LLAMA_3),
    ]:
        assert tokenizer.chat_template() == tokenizer.chat_template(tools=True) == template
        renderer = ChatRenderer(tokenizer, None, ParserNames(tool_calls="hermes"))
        rendered = asyncio.run(renderer.render(chat, is_large=False))
        assert rendered.reply_format.call_format == call_format
