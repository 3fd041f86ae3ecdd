"""The prompt that a conversation makes, and the tool calls read from a known reply."""

from contextlib import contextmanager

import pytest
from transformers import AutoTokenizer

from lora_serve.text.tokenizer import Tokenizer
from tests.api.scripted import ScriptedService, adapter
from tests.api.serving import serving
from tests.text import vocabularies

QUESTION = [{"role": "user", "content": "Weather?"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
OSLO, LIMA = (
    f'{{"name": "weather", "arguments": {{"city": "{city}"}}}}' for city in ("Oslo", "Lima")
)


def last_prompt(server, tokenizer=None):
    return (tokenizer or server.service.tokenizer).decode(
        server.service.requests[-1].prompt_token_ids
    )


@contextmanager
def serving_template(folder, template, special=()):
    tokenizer = Tokenizer(vocabularies.save_byte_level(folder, template, special))
    with serving(ScriptedService(tokenizer), tokenizer) as server:
        yield server


def test_parts_and_the_developer_role(scripted):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    scripted.client.chat.completions.create(model="base", messages=messages)
    assert (
        last_prompt(scripted) == "<s>system\nBe brief.</s>\n<s>user\none\ntwo</s>\n<s>assistant\n"
    )


def test_template_variables_and_a_continued_message(tmp_path):
    with serving_template(tmp_path, "{{ mood }}" + vocabularies.CHATML) as server:
        messages = [{"role": "assistant", "content": "Once"}]
        server.chat(
            messages=messages, continue_final_message=True, chat_template_kwargs={"mood": "calm"}
        )
        assert last_prompt(server) == "calm<s>assistant\nOnce"


def test_an_adapter_brings_its_own_tokenizer_and_template(scripted, tmp_path):
    own = Tokenizer(
        vocabularies.save_byte_level(tmp_path, "<turn>{{ messages[0].content }}", ["<turn>"])
    )
    for name, folder in (("own", tmp_path), ("broken", tmp_path / "missing")):
        info = scripted.service.adapters[name] = adapter(name, has_tokenizer=True)
        scripted.service.folders[info.digest] = folder
    scripted.service.say("XYZ")
    choice = scripted.chat(model="own", return_token_ids=True, max_tokens=3).json()["choices"][0]
    assert last_prompt(scripted, own) == "<turn>hi"
    assert choice["message"]["content"] == own.decode(choice["token_ids"]) != "XYZ"
    assert scripted.http.post("/tokenize", json={"model": "own", "prompt": "<turn>"}).json()[
        "tokens"
    ] == [2]
    assert scripted.chat(model="broken").json()["error"]["code"] == "invalid_adapter"


@pytest.mark.parametrize(
    ("template", "special", "text", "content"),
    [
        (
            vocabularies.HERMES,
            ["<tool_call>", "</tool_call>"],
            f"Looking.<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>\n{LIMA}\n</tool_call>",
            "Looking.",
        ),
        (
            vocabularies.LLAMA_3,
            ["<|python_tag|>"],
            f"<|python_tag|>{OSLO}; {LIMA}".replace("arguments", "parameters"),
            None,
        ),
    ],
    ids=["hermes", "llama-3"],
)
def test_automatic_tool_calls_whole_and_streamed(tmp_path, template, special, text, content):
    with serving_template(tmp_path, template, special) as server:
        chat = server.client.chat.completions
        request = {"model": "base", "messages": QUESTION, "tools": TOOLS}
        server.service.say(text, per_output=3)
        with chat.stream(**request, n=2) as stream:
            choices = [*stream.get_final_completion().choices, *chat.create(**request).choices]
        for choice in choices:
            calls = choice.message.tool_calls
            assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", content)
            assert [(call.function.name, call.function.arguments) for call in calls] == [
                ("weather", '{"city": "Oslo"}'),
                ("weather", '{"city": "Lima"}'),
            ]
            assert calls[0].id != calls[1].id
        assert '"name": "weather"' in last_prompt(server)
        assert server.service.requests[-1].params.grammar is None

        assert chat.create(**request, tool_choice="none").choices[0].message.tool_calls is None
        server.service.say("Sunny.")
        (choice,) = chat.create(**request).choices
        assert choice.finish_reason == "stop"
        assert choice.message.content == "Sunny."
        assert choice.message.tool_calls is None


@pytest.mark.parametrize(
    "template", [vocabularies.HERMES, vocabularies.CHATML], ids=["hermes", "no-tools"]
)
def test_the_model_sees_its_tools_its_call_and_the_result(tmp_path, template):
    with serving_template(tmp_path, template) as server:
        server.service.say(
            f"<tool_call>{OSLO}</tool_call>" if template == vocabularies.HERMES else OSLO
        )
        request = {"model": "base", "tools": TOOLS, "tool_choice": "required"}
        message = (
            server.client.chat.completions.create(messages=QUESTION, **request).choices[0].message
        )
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "snow"}
        server.client.chat.completions.create(messages=[*QUESTION, message, result], **request)
        prompt = last_prompt(server)
        assert (
            prompt.index('{"type": "object"}')
            < prompt.index("Weather?")
            < prompt.index(OSLO)
            < prompt.index("snow")
        )


def test_call_ids_suit_a_template_that_demands_nine_characters(tmp_path):
    refuse = "{{ raise_exception('Tool call IDs should be alphanumeric strings with length 9!') }}"
    template = (
        "{% for m in messages %}{{ m.content }} {% for call in m.tool_calls %}"
        "{% if not call.id is defined or call.id|length != 9 %}REFUSE{% endif %}"
        "{{ call.function | tojson }} {{ call.id }} {% endfor %}"
        "{% if m.role == 'tool' %}{% if m.tool_call_id|length != 9 %}REFUSE{% endif %}"
        "{{ m.tool_call_id }}{% endif %}"
        "{% endfor %}."
    ).replace("REFUSE", refuse)
    with serving_template(tmp_path, template) as server:
        server.service.say(OSLO)
        request = {"tools": TOOLS, "tool_choice": "required"}
        message = server.chat(messages=QUESTION, **request).json()["choices"][0]["message"]
        (call,) = message["tool_calls"]
        assert len(call["id"]) == 9 and call["id"].isalnum()
        shown = []
        for call_id in (
            call["id"],
            "call_0123456789abcdef01234567",
            "call_1123456789abcdef01234567",
        ):
            sent_back = {**message, "tool_calls": [{**call, "id": call_id}]}
            result = {"role": "tool", "tool_call_id": call_id, "content": "snow"}
            assert server.chat(messages=[*QUESTION, sent_back, result], **request).is_success
            *_, of_call, _, of_result = last_prompt(server).removesuffix(".").split()
            assert of_call == of_result
            shown.append(of_call)
        assert shown[0] == call["id"] and len(set(shown)) == 3


def test_other_templates_see_call_ids_as_they_were_sent(tmp_path):
    template = "{{ tools }}{% for m in messages %}{{ m.content }} {{ m.tool_call_id }}{% endfor %}"
    with serving_template(tmp_path, template) as server:
        server.chat(
            messages=[{"role": "tool", "tool_call_id": "functions.weather:0", "content": "snow"}]
        )
        assert last_prompt(server).endswith("snow functions.weather:0")


def test_tokenize_and_detokenize(scripted, tokenizer):
    tokens = scripted.http.post("/tokenize", json={"prompt": "naïve</s>"}).json()["tokens"]
    assert tokens == tokenizer.encode("naïve</s>")
    assert scripted.http.post("/detokenize", json={"tokens": tokens}).json() == {
        "prompt": "naïve</s>"
    }
    assert scripted.http.post("/detokenize", json={"tokens": [9999]}).status_code == 400
    assert scripted.http.post("/tokenize", json={"messages": QUESTION}).json()[
        "tokens"
    ] == tokenizer.encode_chat(QUESTION)
    info = scripted.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("</s>", vocabularies.CHATML)


def test_reasoning_is_returned_apart(tokenizer):
    with serving(ScriptedService(tokenizer), tokenizer, reasoning_parser="qwen3") as server:
        server.service.say("<think>\nHm.\n</think>\n\nAt noon.")
        message = server.chat().json()["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("Hm.", "At noon.")


def test_reasoning_is_taken_back_under_either_name(tmp_path):
    with serving_template(tmp_path, "{{ messages[1].reasoning_content }}.") as server:
        for name in ("reasoning", "reasoning_content"):
            server.chat(messages=[*QUESTION, {"role": "assistant", "content": "So.", name: "Hm"}])
            assert last_prompt(server) == "Hm."


def test_only_a_new_message_drops_the_space_before_its_first_word(tmp_path):
    template = "{% for m in messages %}[INST] {{ m.content }}{% endfor %} [/INST]"
    tokenizer = Tokenizer(vocabularies.save_sentencepiece(tmp_path, template))
    with serving(ScriptedService(tokenizer), tokenizer) as server:
        server.service.say("the sea")
        chat = server.client.chat.completions
        (choice,) = server.chat(return_token_ids=True).json()["choices"]
        decoded = AutoTokenizer.from_pretrained(tmp_path).decode(choice["token_ids"], True)
        assert choice["message"]["content"] == decoded == "the sea"
        chunks = chat.create(model="base", messages=QUESTION, stream=True)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "the sea"

        continued = server.chat(continue_final_message=True).json()["choices"][0]["message"]
        assert continued["content"] == server.complete().json()["choices"][0]["text"] == " the sea"
