"""From the engine's outputs for one request to the result of `LLM`'s call."""

from typing import Protocol

from lora_serve.engine.request import Output, Request
from lora_serve.llm.completion import Classification, Completion
from lora_serve.text.calls.values import parse_object
from lora_serve.text.labels import judge
from lora_serve.text.output_processor import Finish, TextOptions
from lora_serve.text.parts import calls_of
from lora_serve.text.reply_format import ReplyFormat
from lora_serve.text.tokenizer import Json


class Collector(Protocol):
    request: Request

    def add(self, output: Output) -> bool:
        """Take in the request's next output, and tell whether the result is now whole."""


class CompletionCollector:
    def __init__(self, request: Request, reply_format: ReplyFormat) -> None:
        self.request = request
        self.result = Completion(request.prompt_token_ids)
        self._reply_format = reply_format
        self._output_processor = reply_format.output_processor(request, TextOptions())

    def add(self, output: Output) -> bool:
        delta = self._output_processor.process(output)
        completion = self.result
        completion.text += delta.text
        completion.tokens += delta.tokens
        completion.prompt_logprobs = completion.prompt_logprobs or output.prompt_logprobs
        completion.cached_tokens += output.num_cached_tokens
        completion.drafted_tokens += output.num_draft_tokens
        completion.accepted_tokens += output.num_accepted_tokens
        if delta.finish:
            completion.finish_reason = delta.finish.reason
            completion.tool_calls = self._whole_calls(delta.finish)
        return delta.finish is not None

    def _whole_calls(self, finish: Finish) -> list[Json]:
        """Return the calls in the text whose arguments are whole, as chat templates take them."""
        calls: list[Json] = []
        for call in calls_of(self._reply_format.parser().add(self.result.text, finish)):
            arguments = parse_object(call.arguments)
            if arguments is not None:
                function = {"name": call.name, "arguments": arguments}
                calls.append({"id": call.id, "type": "function", "function": function})
        return calls


class ClassificationCollector:
    result: Classification

    def __init__(self, request: Request, *, use_activation: bool) -> None:
        self.request = request
        self._use_activation = use_activation

    def add(self, output: Output) -> bool:
        request = self.request
        assert request.classifier
        logits = output.label_logits
        verdict = judge(request.classifier, logits, use_activation=self._use_activation)
        self.result = Classification(request.prompt_token_ids, *verdict, output.num_cached_tokens)
        return True
