"""POST /tokenize and /detokenize, and GET /tokenizer_info, in vLLM's shapes."""

from functools import partial

from fastapi import Response
from pydantic import Field

from lora_serve.api.context import Context
from lora_serve.api.http.json_pieces import LazyArray, built_if_small
from lora_serve.api.http.request_model import Name, RequestModel, TokenIds
from lora_serve.api.http.responses import json_response
from lora_serve.api.http.routes import Info, Routes
from lora_serve.api.openai.conversation import ConversationRequest, Message
from lora_serve.errors import RequestError
from lora_serve.serving import limits
from lora_serve.serving.inputs import RequestInfo
from lora_serve.serving.offload import off_loop_if


class TokenizeRequest(ConversationRequest):
    """A prompt or a conversation. Without a `model`, it is for the base model."""

    model: Name | None = None
    prompt: str | None = None
    messages: list[Message] = Field([], max_length=limits.MAX_MESSAGES, fail_fast=True)
    add_special_tokens: bool | None = None
    """The default is true for a prompt and false for messages, as in the completion routes."""


class DetokenizeRequest(RequestModel):
    """Token ids. Without a `model`, they are the base model's."""

    model: Name | None = None
    tokens: TokenIds = Field(max_length=limits.MAX_TOKENIZE_LENGTH)


def add_routes(routes: Routes, context: Context) -> None:
    async def tokenize(request: TokenizeRequest, info: RequestInfo) -> Response:
        """Give the token ids of a prompt or of a conversation."""
        has_prompt = request.prompt is not None
        if has_prompt == bool(request.messages):
            raise RequestError("give either prompt or messages", "prompt")
        model = await context.resolver.resolve(request.model or "", info)

        text = request.prompt
        if text is None:
            convert = partial(request.conversation, with_tools=True)
            conversation = await off_loop_if(info.is_large, convert)
            text, _ = await model.chat.render(conversation, is_large=info.is_large)

        add_special_tokens = request.add_special_tokens
        if add_special_tokens is None:
            add_special_tokens = has_prompt
        token_ids = await model.encode_any_length(
            text, "prompt", add_special_tokens=add_special_tokens
        )
        body = {
            "tokens": LazyArray(token_ids),
            "count": len(token_ids),
            "max_model_len": model.max_model_len,
        }
        return json_response(built_if_small(len(token_ids), lambda: body))

    async def detokenize(request: DetokenizeRequest, info: RequestInfo) -> Response:
        """Give the text of token ids, special tokens included."""
        model = await context.resolver.resolve(request.model or "", info)
        vocab_size = (model.adapter or context.service.limits).vocab_size
        if max(request.tokens, default=0) >= vocab_size:
            raise RequestError(
                f"tokens holds an id outside the vocabulary of {vocab_size}", "tokens"
            )
        text = await model.tokenizer.decode_async(request.tokens)
        return json_response({"prompt": text})

    routes.add_post("/tokenize", TokenizeRequest, tokenize)
    routes.add_post("/detokenize", DetokenizeRequest, detokenize)

    @routes.get("/tokenizer_info")
    async def tokenizer_info(info: Info, model: str = "") -> Response:
        """Give the named special tokens and the chat template."""
        resolved = await context.resolver.resolve(model, info)
        tokenizer = resolved.tokenizer
        named_tokens = {"eos_token": None, **tokenizer.named_tokens}
        return json_response({**named_tokens, "chat_template": tokenizer.chat_template()})
