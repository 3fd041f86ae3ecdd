"""Chats with a vision model: its processor's template, content as parts, and no media."""

import json

import openai
import pytest
from transformers import AutoTokenizer, ProcessorMixin

from lora_serve.text.tokenizer import Tokenizer
from tests.api.scripted import ScriptedService
from tests.api.serving import serving
from tests.text.vocabularies import CHATML, save_byte_level

_EACH = "{% for m in messages %}<s>{{ m.role }}:BODY</s>{% endfor %}"
_PARTS = "{% for part in m.content %}{{ part['text'] | trim }}{% endfor %}"
ONLY_PARTS = _EACH.replace("BODY", _PARTS)
EITHER = _EACH.replace(
    "BODY", "{% if m.content is string %}{{ m.content }}{% else %}" + _PARTS + "{% endif %}"
)
# The system's must be text, the assistant's one part, and the user's parts.
BY_ROLE = _EACH.replace(
    "BODY",
    "{% if m.role == 'system' %}{{ m.content }}"
    "{% elif m.role == 'assistant' %}{{ m.content[0].text }}"
    "{% else %}" + _PARTS + "{% endif %}",
)


class Processor(ProcessorMixin):
    def __init__(self, tokenizer, chat_template=None):
        super().__init__(tokenizer, chat_template=chat_template)


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def chat(system, user, assistant):
    contents = {"system": system, "user": user, "assistant": assistant}
    return [{"role": role, "content": content} for role, content in contents.items()]


def save_model(folder, files, model_type="gemma3"):
    save_byte_level(folder, CHATML)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    for name, template in files.items():
        (folder / name).write_text(json.dumps({"chat_template": template}))
    return folder


def served_prompts(folder, *chats):
    tokenizer = Tokenizer(folder)
    with serving(ScriptedService(tokenizer), tokenizer) as server:
        for messages in chats:
            server.client.chat.completions.create(model="base", messages=messages)
        return [tokenizer.decode(request.prompt_token_ids) for request in server.service.requests]


def processors_prompt(folder, messages):
    template = Processor.get_processor_dict(folder)[0]["chat_template"]
    processor = Processor(AutoTokenizer.from_pretrained(folder), template)
    return processor.apply_chat_template(messages, add_generation_prompt=True)


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.json": ONLY_PARTS},
        {"chat_template.json": EITHER},
        {"processor_config.json": "!" + EITHER, "chat_template.json": EITHER},
    ],
    ids=["only-parts", "either", "config"],
)
def test_the_prompt_is_the_processors(tmp_path, files):
    folder = save_model(tmp_path, files)
    in_parts = chat(parts("Be brief."), parts("one ", "two"), parts("three"))
    expected = processors_prompt(folder, in_parts)
    assert "user:onetwo" in expected
    assert served_prompts(folder, in_parts, chat("Be brief.", "onetwo", "three")) == [expected] * 2


def test_each_role_gets_the_form_that_its_branch_prints(tmp_path):
    folder = save_model(tmp_path, {"chat_template.json": BY_ROLE})
    expected = processors_prompt(folder, chat("a\nb", parts("cd"), parts("e\nf")))
    in_parts = chat(parts("a", "b"), parts("c", "d"), parts("e", "f"))
    assert served_prompts(folder, in_parts, chat("a\nb", "cd", "e\nf")) == [expected] * 2


def test_a_tools_result_in_parts_is_not_printed_as_a_list(tmp_path):
    template = EITHER.replace("m.content is string", "m.content is string or m.role == 'tool'")
    folder = save_model(tmp_path, {"chat_template.json": "{{ tools or '' }}" + template})
    messages = [{"role": "tool", "tool_call_id": "a", "content": parts("42")}]
    assert served_prompts(folder, messages) == ["<s>tool:42</s>"]


def test_a_text_model_ignores_a_processors_file_and_joins_parts_by_newlines(tmp_path):
    folder = save_model(tmp_path, {"chat_template.json": "!"}, model_type="llama")
    (folder / "chat_template.jinja").write_text(EITHER)
    messages = [{"role": "user", "content": parts("one", "two")}]
    assert served_prompts(folder, messages) == ["<s>user:one\ntwo</s>"]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "low"}},
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
        {"type": "file", "file": {"file_data": "AAAA", "filename": "a.pdf"}},
        {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}},
        {"type": "image", "text": "a caption", "image": "AAAA"},
    ],
    ids=lambda part: part["type"],
)
@pytest.mark.parametrize("stream", [False, True])
def test_media_is_a_400_that_names_it(scripted, part, stream):
    messages = chat("Be brief.", [*parts("What is this?"), part], "Hm")
    reason = rf"content\[1\].type is .*{part['type']}.*, but only text is served"
    with pytest.raises(openai.BadRequestError, match=reason) as refusal:
        scripted.client.chat.completions.create(model="base", messages=messages, stream=stream)
    assert refusal.value.param == "messages[1].content[1].type"
    assert not scripted.service.requests
