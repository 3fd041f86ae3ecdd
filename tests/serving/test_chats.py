"""Tools and thinking through a whole conversation, on each family's own chat template."""

import asyncio
import json
from dataclasses import replace

import pytest
from llguidance import LLMatcher, LLTokenizer

from lora_serve import SamplingParams
from lora_serve.errors import RequestError
from lora_serve.serving.chat_renderer import ParserNames
from lora_serve.serving.inputs import GenerationInput, RequestInfo
from lora_serve.serving.metering.request_metrics import RequestMetrics
from lora_serve.serving.model_resolver import ModelResolver
from lora_serve.serving.pipeline import Pipeline
from lora_serve.text.chat_template import Conversation
from lora_serve.text.tokenizer import ChatOptions, Tokenizer
from lora_serve.text.tool_calls import Function, choose_tools
from tests.api.scripted import ScriptedService
from tests.serving.families import reference_prompt, template_of
from tests.text.vocabularies import TAGS, save_byte_level

ASK = {"role": "user", "content": "When is high water?"}
SYSTEM = {"role": "system", "content": "Be brief."}
PARAMETERS = {
    "type": "object",
    "properties": {
        "days": {"type": "array", "items": {"type": "integer"}},
        "port": {"type": "string"},
    },
    "required": ["port"],
}
TIDE = {
    "type": "function",
    "function": {"name": "tide", "description": "Reads the tables.", "parameters": PARAMETERS},
}
HULL, CORK = {"days": [1, 2], "port": 'Hull "港"'}, {"port": "12"}
OK = {"const": {"ok": True}}

# These templates write calls, so what they write is what their models are trained to say.
WRITING_CALLS = [
    *("llama3_1", "llama3_2", "mistral_nemo", "mistral_medium_3_5", "qwen2_5", "qwen3", "qwen3_vl"),
    *("qwen3_coder", "qwen3_5_nothink", "qwen3_5_think", "gemma4", "gemma4_v2", "gemma4_v10"),
]
_CALL = json.dumps({"name": "tide", "arguments": HULL}, ensure_ascii=False)
SAYING = {
    "granite3": f"<|tool_call|>[{_CALL}]",
    "phi4_mini": f"<|tool_call|>[{_CALL}]<|/tool_call|>",
    "smollm3": f"<tool_call>\n{_CALL}\n</tool_call>",
    **dict.fromkeys(["smollm2", "gemma", "gemma3", "llama3", "mistral", "mistral_v2"], _CALL),
    **dict.fromkeys(["phi3", "phi4", "qwen2", "qwen2_5_vl", "deepseek_r1_distill_v2"], _CALL),
    "olmo3_instruct": _CALL,  # its own format is one that no parser reads
}


class Chat:
    """A scripted model with a template, and with that template's tags as special tokens."""

    def __init__(self, folder, template, **parsers):
        tags = [tag for tag in TAGS if tag in template or "<|tool_call|>" in tag]
        tokenizer = Tokenizer(save_byte_level(folder, template, tags))
        self.service = ScriptedService(tokenizer)
        self.service.limits = replace(self.service.limits, max_model_len=1 << 14)
        resolver = ModelResolver(self.service, tokenizer, "base", ParserNames(**parsers))
        self._pipeline = Pipeline(self.service, resolver, RequestMetrics())
        self._table = LLTokenizer(str(folder / "tokenizer.json"), eos_token=self.service.end_token)

    def reply(self, said, messages=(ASK,), mode=None, *, strict=False, schema=None, **fields):
        """Return the whole reply. It must pass the request's grammar."""
        function = Function("tide", PARAMETERS, strict)
        params = SamplingParams(**{"max_tokens": None} | fields.pop("params", {}))
        given = GenerationInput(
            info=RequestInfo("id", is_large=False),
            model="",
            prompts=[Conversation(messages, [TIDE] if mode else [], **fields)],
            prompt_param="messages",
            params=params,
            schema=schema,
            tool_choice=choose_tools([function], mode or "none"),
        )

        async def run():
            return await (await self._pipeline.prepare(given)).complete()

        self.service.say(said)
        (reply,) = asyncio.run(run())
        if grammar := reply.choice.request.params.grammar:
            matcher = LLMatcher(self._table, grammar, log_level=0)
            assert matcher.consume_tokens([token.id for token in reply.tokens]), matcher.get_error()
        return reply

    @property
    def prompt(self):
        return self.service.tokenizer.decode(self.service.requests[-1].prompt_token_ids)


@pytest.fixture
def chat_with(tmp_path):
    return lambda family, **parsers: Chat(tmp_path, template_of(family), **parsers)


def calling(*all_arguments, ids=("abcDEF123", "ghiJKL456"), **fields):
    calls = [
        {"id": call_id, "type": "function", "function": {"name": "tide", "arguments": arguments}}
        for call_id, arguments in zip(ids, all_arguments, strict=False)
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"At {hour} o'clock."}
        for hour, call in enumerate(calls, 5)
    ]
    return [{"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


def sent_back(reply):
    calls = reply.tool_calls
    return calling(*(c.arguments for c in calls), ids=[c.id for c in calls], content=reply.text)


def trained_reply(family, *all_arguments):
    """Return what the family's template writes for a reply with these calls."""
    prompt = reference_prompt(family, [ASK], [TIDE])
    messages = [ASK, calling(*all_arguments)[0]]
    whole = reference_prompt(family, messages, [TIDE], add_generation_prompt=False)
    said = whole.removeprefix(prompt.removesuffix("<|channel>thought\n<channel|>"))
    for end in ("<|im_end|>", "<|eot_id|>", "</s>", "<|tool_response>", "<turn|>"):
        said = said.partition(end)[0]
    return said


def arguments_of(reply):
    assert all(call.name == "tide" for call in reply.tool_calls)
    return [json.loads(call.arguments) for call in reply.tool_calls]


@pytest.mark.parametrize("family", WRITING_CALLS)
def test_a_call_in_the_familys_format_goes_back_as_transformers_renders_it(chat_with, family):
    chat = chat_with(family, reasoning="gemma4" if "gemma" in family else "qwen3")
    calls = [HULL] if "llama" in family else [HULL, CORK]
    said = trained_reply(family, *calls)
    reply = chat.reply(said, mode="auto")
    assert chat.prompt == reference_prompt(family, [ASK], [TIDE])
    assert (reply.text, arguments_of(reply), reply.finish.awaits_results) == ("", calls, True)

    assert chat.reply("At noon.", [ASK, *sent_back(reply)], "auto").finish.awaits_results is False
    history = calling(*calls, ids=[call.id for call in reply.tool_calls])
    assert chat.prompt == reference_prompt(family, [ASK, *history], [TIDE])

    if family == "mistral_nemo":  # under a grammar the model writes no ids
        said = f"[TOOL_CALLS][{_CALL}]"
    for mode in ("auto", "required"):
        assert arguments_of(chat.reply(said, mode=mode, strict=True))[0] == HULL


@pytest.mark.parametrize("family", SAYING)
def test_a_template_that_writes_no_calls_gets_them_as_the_model_said_them(chat_with, family):
    chat = chat_with(family)
    reply = chat.reply(SAYING[family], [SYSTEM, ASK], "auto", strict=True)
    assert (reply.text, arguments_of(reply), reply.finish.awaits_results) == ("", [HULL], True)
    chat.reply("At noon.", [SYSTEM, ASK, *sent_back(reply)], "auto")
    positions = [chat.prompt.index(text) for text in ("tables", "water", SAYING[family], "At 5")]
    assert positions == sorted(positions)


@pytest.mark.parametrize("family", [*WRITING_CALLS, *SAYING, "deepseekv3"])
def test_whatever_an_agent_sends_back_reaches_the_model(chat_with, family):
    chat = chat_with(family)
    messages = [
        SYSTEM,
        {"role": "developer", "content": "Use the tables."},
        ASK,
        {"role": "assistant", "content": ""},
        {"role": "user", "content": "Go on."},
        *calling("", '{"port": "Co', ids=["call_0123456789abcdef", "functions.tide:1"]),
        *calling("Leith", content="Once more."),
    ]
    for mode in ("auto", "required"):
        chat.reply("", messages, mode, params={"max_tokens": 0})
        for text in ("Reads the tables", "Use the", "Go on.", "Co", "At 6", "Leith"):
            assert text in chat.prompt


def test_llama_gets_one_call_to_a_turn_with_its_own_result(chat_with):
    chat = chat_with("llama3_1")
    reply = chat.reply(f"{trained_reply('llama3_1', HULL)}; {_CALL}", mode="auto")
    assert arguments_of(reply) == [HULL, HULL]
    message, of_hull, of_cork = calling(HULL, CORK)
    chat.reply("", [ASK, message, of_cork, of_hull], "auto")
    turns = [calling(HULL)[0], of_hull, calling(CORK)[0], of_cork]
    assert chat.prompt == reference_prompt("llama3_1", [ASK, *turns], [TIDE])


def test_empty_and_cut_arguments_reach_the_template_as_objects(chat_with):
    chat = chat_with("qwen3")
    chat.reply("", [ASK, *calling("", '{"port": "Co')], "auto")
    assert chat.prompt == reference_prompt("qwen3", [ASK, *calling({}, {"port": "Co"})], [TIDE])


@pytest.mark.parametrize("depth", [90, 150, 900, 9000])
def test_deeply_nested_arguments_can_be_sent_back(chat_with, depth):
    chat = chat_with("smollm2", tool_calls="gemma4")
    chat.service.limits = replace(chat.service.limits, max_model_len=1 << 15)
    nested = "[" * depth + "]" * depth
    chat.reply("", [ASK, *calling(f'{{"days": {nested}}}')], "auto")
    assert nested in chat.prompt


def test_a_template_that_wants_the_arguments_as_text_gets_them_as_they_were_sent(chat_with):
    chat = chat_with("deepseekv3")
    messages = [ASK, *calling('{"port":"Hull"}')]
    chat.reply("", messages)
    assert chat.prompt == reference_prompt("deepseekv3", messages)


def test_the_text_beside_a_call_does_not_end_gemmas_turn(chat_with):
    chat = chat_with("gemma4")
    for text in ("Looking.", "<|channel>thought\nLooking.\n<channel|>"):
        reply = chat.reply(text + trained_reply("gemma4", HULL), mode="auto")
        chat.reply("", [ASK, *sent_back(reply)], "auto")
        expected = calling(HULL, reasoning_content="Looking.")
        assert chat.prompt == reference_prompt("gemma4", [ASK, *expected], [TIDE])
        assert chat.prompt.endswith("<tool_response|>")


def test_the_developer_role_stays_only_where_the_template_has_a_branch_for_it(tmp_path):
    body = "{{ 'DEV' if m.role == 'developer' else m.role }}:{{ m.content }}"
    any_role = "{{ m.role | upper }}:{{ m.content }}"
    messages = [{"role": "developer", "content": "a"}]
    for template, expected in [(body, "DEV:a"), (any_role, "SYSTEM:a")]:
        chat = Chat(tmp_path, "{% for m in messages %}" + template + "{% endfor %}")
        chat.reply("", messages)
        assert chat.prompt == expected


def test_tools_that_a_template_drops_are_listed_in_a_message_or_else_refused(tmp_path):
    only_for_trials = "{{ tools if messages[0].content == 'Hi' }}<tool_call></tool_call>"
    chat = Chat(tmp_path, only_for_trials + "{{ messages[0].content }}")
    chat.reply("", mode="auto")
    assert "Reads the tables." in chat.prompt
    with pytest.raises(RequestError, match="never see the tools"):
        Chat(tmp_path, "{# tools #}Hello").reply("", mode="auto")


def test_a_template_that_takes_no_form_gives_its_own_reason(tmp_path):
    chat = Chat(tmp_path, "{{ raise_exception('got ' ~ messages | length) }}")
    with pytest.raises(RequestError, match="refused the messages: got 2"):
        chat.reply("", [SYSTEM, ASK])


def test_a_named_parser_sets_the_format_that_is_taught_and_read(chat_with):
    chat = chat_with("smollm2", tool_calls="qwen3_xml")
    said = trained_reply("qwen3_coder", HULL)
    assert arguments_of(chat.reply(said, mode="auto")) == [HULL]
    assert "<tool_call>\n<function=" in chat.prompt


@pytest.mark.parametrize("parser", [None, "qwen3"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_thinking_2507"])
def test_a_call_that_is_drafted_while_thinking_is_no_call(chat_with, family, parser):
    chat = chat_with(family, reasoning=parser)
    thought = f"Perhaps {trained_reply('qwen2_5', HULL)} but no."
    block = ("<think>\n" if family == "qwen3" else "") + f"{thought}\n</think>\n\n"
    for answer, calls in [("At noon.", []), (trained_reply("qwen2_5", CORK), [CORK])]:
        reply = chat.reply(block + answer, mode="auto")
        assert (arguments_of(reply), reply.finish.awaits_results) == (calls, bool(calls))
        text = "" if calls else answer
        assert (reply.reasoning, reply.text) == ((thought, text) if parser else ("", block + text))


@pytest.mark.parametrize(
    ("family", "parser", "said"),
    [
        ("qwen3", "qwen3", "<think>\nHm.\n</think>\n\n"),
        ("deepseek_r1_distill", "deepseek_r1", "Hm.\n</think>\n\n"),
        ("gemma4", "gemma4", "<|channel>thought\nHm.\n<channel|>"),
        ("mistral_medium_3_5", "mistral", "[THINK]Hm.[/THINK]"),
    ],
)
def test_with_a_parser_thinking_comes_apart_and_before_the_grammar(chat_with, family, parser, said):
    chat = chat_with(family, reasoning=parser)
    reply = chat.reply(said + '{"ok": true}', schema=OK)
    assert chat.prompt == reference_prompt(family, [ASK])
    assert (reply.reasoning, reply.text) == ("Hm.", '{"ok": true}')


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "gemma4", "mistral_medium_3_5"])
def test_reasoning_that_is_sent_back_beside_a_call_is_in_the_prompt(chat_with, family):
    chat = chat_with(family)
    chat.reply("", [ASK, *calling(HULL, reasoning_content="Spring tide?")], "auto")
    assert "Spring tide?" in chat.prompt


def test_without_a_parser_a_grammar_closes_the_block_as_the_template_would(chat_with):
    chat = chat_with("qwen3_5_think")
    assert chat.reply('{"ok": true}', schema=OK).text == '{"ok": true}'
    assert chat.prompt == reference_prompt("qwen3_5_think", [ASK], enable_thinking=False)
    assert chat.reply("Hm.</think>").text.startswith("Hm.")
    assert chat.prompt.endswith("<think>\n")


def test_a_continued_message_may_be_inside_its_think_block(chat_with):
    chat = chat_with("smollm2", reasoning="qwen3")
    options = ChatOptions(add_generation_prompt=False, continue_final_message=True)
    for begun, expected in [("<think>Hm", ("so", "Noon")), ("At", ("", "so</think>Noon"))]:
        messages = [ASK, {"role": "assistant", "content": begun}]
        reply = chat.reply("so</think>Noon", messages, options=options)
        assert (reply.reasoning, reply.text) == expected


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3_coder", "gemma4", "mistral_medium_3_5"])
def test_a_call_that_is_cut_off_is_not_to_be_run_and_can_be_sent_back(chat_with, family):
    chat = chat_with(family)
    said = trained_reply(family, {"port": "Hull"})
    start = said[: said.index("Hull")]
    num_tokens = len(chat.service.tokenizer.encode(start))
    stop_id = chat.service.tokenizer.encode("H")[0]
    for text, params, reason in [
        (start, {}, "stop"),
        (said, {"stop": "Hull"}, "stop"),
        (said, {"stop_token_ids": [stop_id]}, "stop"),
        (said, {"max_tokens": num_tokens}, "length"),
    ]:
        reply = chat.reply(text, mode="auto", params=params)
        finish = reply.finish
        assert (finish.reason, finish.awaits_results, finish.has_cut_call) == (reason, False, True)
        assert (reply.text, reply.tool_calls[0].arguments) == ("", '{"port": "')
        chat.reply("", [ASK, *sent_back(reply)], "auto")
    for mode in ("auto", "required"):
        assert chat.reply(said, mode=mode, params={"max_tokens": 4}).parts == []
