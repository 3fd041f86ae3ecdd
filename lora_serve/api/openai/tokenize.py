"""POST /tokenize and /detokenize, and GET /tokenizer_info, in vLLM's shapes."""

from fastapi import Response
from pydantic import Field

from lora_serve.api.context import Context
from lora_serve.api.http.body import Name, RequestModel, TokenIds
from lora_serve.api.http.json_pieces import LazyArray, built_if_small
from lora_serve.api.http.routes import Routes, json_reply
from lora_serve.api.openai.conversation import Conversation, Message
from lora_serve.errors import RequestError
from lora_serve.serving import limits


class TokenizeRequest(Conversation):
    model: Name | None = None
    prompt: str | None = None
    messages: list[Message] = Field([], max_length=limits.MAX_MESSAGES, fail_fast=True)
    add_special_tokens: bool | None = None
    """The default is true for a prompt and false for messages, as in the completion routes."""


class DetokenizeRequest(RequestModel):
    model: Name | None = None
    tokens: TokenIds = Field(max_length=limits.MAX_TOKENIZE_LENGTH)


def add_tokens(routes: Routes, context: Context) -> None:
    async def tokenize(body: TokenizeRequest, request_id: str) -> Response:
        """The token ids of a prompt or of a conversation."""
        if (body.prompt is None) == (not body.messages):
            raise RequestError("give either prompt or messages", "prompt")
        target = await context.catalog.find(body.model)
        text = body.prompt
        if text is None:
            text = await body.render(target, body.tools)
        if len(text) > limits.MAX_TOKENIZE_LENGTH:
            raise RequestError(
                f"the text is over {limits.MAX_TOKENIZE_LENGTH} characters", "prompt"
            )
        add_special = (
            not body.messages if body.add_special_tokens is None else body.add_special_tokens
        )
        tokens = await target.tokenizer.encode_async(text, "prompt", add_special_tokens=add_special)
        reply = {
            "tokens": LazyArray(tokens),
            "count": len(tokens),
            "max_model_len": target.max_model_len,
        }
        return json_reply(built_if_small(len(tokens), lambda: reply))

    async def detokenize(body: DetokenizeRequest, request_id: str) -> Response:
        """The text of token ids, special tokens included."""
        target = await context.catalog.find(body.model)
        vocab_size = (target.adapter or context.service.limits).vocab_size
        if max(body.tokens, default=0) >= vocab_size:
            raise RequestError(
                f"tokens holds an id outside the vocabulary of {vocab_size}", "tokens"
            )
        text = await target.tokenizer.decode_async(body.tokens)
        return json_reply({"prompt": text})

    routes.accept("/tokenize", TokenizeRequest, tokenize)
    routes.accept("/detokenize", DetokenizeRequest, detokenize)

    @routes.get("/tokenizer_info")
    async def tokenizer_info(model: str = "") -> Response:
        """The named special tokens and the chat template."""
        tokenizer = (await context.catalog.find(model)).tokenizer
        return json_reply(
            {
                "eos_token": None,
                **tokenizer.named_tokens,
                "chat_template": tokenizer.chat_template(),
            }
        )
