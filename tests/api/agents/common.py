"""A template that thinks and calls tools, the replies of its model, and the real clients."""

import json

import anthropic
import openai

TEMPLATE = (
    "{% if tools %}<s>tools\n{{ tools | tojson }} Call in <tool_call></tool_call>.</s>\n{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}{{ m.tool_call_id }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
    "{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Look at the sky.", "parameters": CITY}
RESPONSES_TOOL = {"type": "function", **FUNCTION}
ANTHROPIC_TOOL = {"name": "weather", "description": "Look at the sky.", "input_schema": CITY}
QUESTION = [{"role": "user", "content": "Weather?"}]


def call_of(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


THOUGHT = "<think>\nTwo cities.\n</think>"
EVERY_PART = f"{THOUGHT}\n\nLooking.{call_of('Oslo')}\n{call_of('Lima')}"
CUT_CALL = '<tool_call>\n{"name": "weather", "arguments": {"days": 2, "city": "Os'


def openai_client(server):
    """This client checks every reply and event against its own types."""
    options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{server.url}/v1", **options)


def anthropic_client(server, **options):
    """This client checks every reply and event against its own types."""
    defaults = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=server.url, open_telemetry=False, **defaults | options)


def last_prompt(server):
    return server.service.tokenizer.decode(server.service.requests[-1].prompt_token_ids)


def say_in_turn(service, *replies):
    """Give each reply to one request."""
    scripts = []
    for text in replies:
        service.say(text)
        scripts.append(service.script)
    service.script = lambda request: scripts.pop(0)(request)


def named_events(response):
    """Return a stream's events, each of which must be named after its type."""
    events = []
    for frame in response.raise_for_status().text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
