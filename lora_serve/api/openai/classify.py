"""POST /classify, in vLLM's shape."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import Field

from lora_serve.api.context import Context
from lora_serve.api.http.json_pieces import LazyArray, built_if_small
from lora_serve.api.http.request_model import Name, only
from lora_serve.api.http.responses import json_response
from lora_serve.api.http.routes import Routes
from lora_serve.api.openai.conversation import ConversationRequest, Message
from lora_serve.api.openai.protocol import Prompts, as_prompt_list
from lora_serve.api.sampling import CacheSalt, Priority, as_user_id
from lora_serve.engine.admission import CLASSIFYING
from lora_serve.errors import RequestError
from lora_serve.serving import limits
from lora_serve.serving.choice import Choice
from lora_serve.serving.inputs import GenerationInput, Prompt, RequestInfo
from lora_serve.serving.offload import off_loop_if
from lora_serve.text.labels import judge

_WHOLE_CONTEXT = -1


class ClassifyRequest(ConversationRequest):
    """One input or several, each as text or as token ids. Or one conversation."""

    model: Name
    input: Prompts | None = None
    messages: list[Message] = Field([], max_length=limits.MAX_MESSAGES, fail_fast=True)
    add_generation_prompt: bool | None = False
    add_special_tokens: bool | None = None
    """The default is true for an input and false for messages, as in the completion routes."""
    use_activation: bool = True
    """Without it, `probs` holds the logits."""
    truncate_prompt_tokens: int | None = Field(None, ge=_WHOLE_CONTEXT, lt=2**31)
    """The most tokens to keep of each input. -1 means as many as the context holds."""
    truncation_side: Literal["left", "right"] = "right"
    """The end at which tokens are cut off."""
    cache_salt: CacheSalt = ""
    priority: Priority = 0
    request_id: Name | None = None
    """Goes into the reply's `id`, in place of the `X-Request-Id`."""
    user: Any = None
    padding: Annotated[str, only("do_not_pad")] = "do_not_pad"


def add_routes(routes: Routes, context: Context) -> None:
    async def classify(request: ClassifyRequest, info: RequestInfo) -> Response:
        """Give a classifier adapter's probabilities for some inputs, or for a conversation."""
        prompts = await off_loop_if(info.is_large, partial(_prompts, request))
        given = _generation_input(request, prompts, info, context.service.limits.max_model_len)
        generation = await context.pipeline.prepare(given)
        await generation.complete()

        choices = generation.choices
        num_tokens = sum(len(choice.request.prompt_token_ids) for choice in choices)
        items = (_item(choice, request.use_activation) for choice in choices)
        body = {
            "id": f"classify-{request.request_id or info.request_id}",
            "object": "list",
            "created": int(time.time()),
            "model": request.model,
            "data": LazyArray(items, batch_size=1),
            "usage": {
                "prompt_tokens": num_tokens,
                "completion_tokens": 0,
                "total_tokens": num_tokens,
            },
        }
        num_probs = sum(len(choice.label_logits) for choice in choices)
        return json_response(built_if_small(num_probs, lambda: body))

    routes.add_post("/classify", ClassifyRequest, classify)


def _prompts(request: ClassifyRequest) -> Sequence[Prompt]:
    if (request.input is None) != bool(request.messages):
        raise RequestError("give either input or messages", "input")
    if request.input is None:
        return [request.conversation(with_tools=True)]
    return as_prompt_list(request.input)


def _generation_input(
    request: ClassifyRequest, prompts: Sequence[Prompt], info: RequestInfo, max_model_len: int
) -> GenerationInput:
    has_input = request.input is not None
    num_kept = request.truncate_prompt_tokens
    if num_kept == 0:
        raise RequestError(
            "truncate_prompt_tokens must be -1 or positive", "truncate_prompt_tokens"
        )
    add_special_tokens = request.add_special_tokens
    return GenerationInput(
        info=info,
        task="classify",
        model=request.model,
        prompts=prompts,
        prompt_param="input" if has_input else "messages",
        params=CLASSIFYING,
        add_special_tokens=has_input if add_special_tokens is None else add_special_tokens,
        truncate_prompt_tokens=max_model_len if num_kept == _WHOLE_CONTEXT else num_kept,
        truncation_side=request.truncation_side,
        cache_salt=request.cache_salt,
        user=as_user_id(request.user),
        priority=request.priority,
    )


def _item(choice: Choice, use_activation: bool) -> dict[str, Any]:
    classifier = choice.request.classifier
    assert classifier
    label, probs = judge(classifier, choice.label_logits, use_activation=use_activation)
    return {"index": choice.index, "label": label, "probs": probs, "num_classes": len(probs)}
