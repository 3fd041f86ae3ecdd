"""The chat templates of the families that are served, and what transformers makes of a chat."""

from importlib.metadata import distribution

from transformers.tokenization_utils_base import PreTrainedTokenizerBase

_TRL_TEMPLATES = distribution("trl").locate_file("trl/chat_templates")
_TURNS = "{% for m in messages %}<s>{{ m.role }}\nBODY</s>{% endfor %}<s>assistant\n"

# TRL's package has no template of these families. Each sketches how the real one treats tools.
_SKETCHES = {
    "mistral_nemo": (
        "{% for m in messages %}"
        "{% if m.role == 'user' %}[AVAILABLE_TOOLS]{{ tools | tojson }}[INST]{{ m.content }}[/INST]"
        "{% elif m.tool_calls %}[TOOL_CALLS][{% for call in m.tool_calls %}"
        "{% if call.id | length != 9 %}{{ raise_exception('ids must have length 9') }}{% endif %}"
        '{{ (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}{{ ", " if not loop.last }}'
        "{% endfor %}]</s>"
        "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }}{{ m.content }}"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    ),
    "granite3": (
        "{% if tools %}Reply with <|tool_call|> and a JSON list.{{ tools | tojson }}{% endif %}"
        + _TURNS.replace("BODY", "{{ m.content }}")
    ),
    "smollm3": (
        '{% if tools %}{{ tools }} Call as <tool_call>\n{"name": ...}\n</tool_call>{% endif %}'
        + _TURNS.replace("BODY", "{{ m.content }}")
    ),
}


def template_of(family):
    return _SKETCHES.get(family) or (_TRL_TEMPLATES / f"{family}.jinja").read_text("utf-8")


def reference_prompt(family, messages, tools=None, **options):
    return PreTrainedTokenizerBase().apply_chat_template(
        messages,
        tools,
        chat_template=template_of(family),
        tokenize=False,
        **{"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"} | options,
    )
