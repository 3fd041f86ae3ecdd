"""The one way from a `GenerationInput` to a `Generation`, under every protocol."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lora_serve.engine.admission import ModelLimits, admit, require_task
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.errors import RequestError
from lora_serve.sandbox.grammars import check_grammar_async
from lora_serve.serving import limits
from lora_serve.serving.choice import Choice
from lora_serve.serving.generation import Generation
from lora_serve.serving.inputs import GenerationInput, Prompt
from lora_serve.serving.metering.request_metrics import SUMS, RequestMetrics
from lora_serve.serving.model_resolver import ModelResolver, ResolvedModel
from lora_serve.serving.offload import MAX_INLINE_ITEMS, off_loop_if
from lora_serve.serving.service import Service
from lora_serve.serving.tenants.concurrency import ConcurrencyLimit
from lora_serve.text.chat_template import Conversation
from lora_serve.text.reasoning import Thinking
from lora_serve.text.reply_format import ReplyFormat


class Pipeline:
    """Prepares the generations of one ingress."""

    def __init__(
        self,
        service: Service,
        resolver: ModelResolver,
        metrics: RequestMetrics,
    ) -> None:
        self._service = service
        self._resolver = resolver
        self._metrics = metrics
        self._concurrency = ConcurrencyLimit()

    async def prepare(self, given: GenerationInput) -> Generation:
        """Resolve the model, then render, tokenise and admit each prompt, with its grammar.

        Whatever is wrong with a request is raised here, before any choice runs.
        """
        given.info.record.model = given.model if isinstance(given.model, str) else SUMS
        num_sequences = len(given.prompts) * given.n
        if num_sequences > limits.MAX_SEQUENCES:
            raise RequestError(f"prompts times n must be at most {limits.MAX_SEQUENCES}", "n")
        reservation = self._concurrency.reserve(given.tenant, num_sequences)
        given.info.cleanup.callback(reservation.release_all)

        model = await self._resolver.resolve(given.model, given.info, given.user)
        require_task(model.adapter, given.task)
        prediction = await model.encode_prediction(given.prediction)

        builder = _ChoiceBuilder(given, model, self._service.limits)
        all_params: dict[Thinking, SamplingParams] = {}  # no more of a grammar depends on a prompt
        for position, given_prompt in enumerate(given.prompts):
            if position:
                await asyncio.sleep(0)  # Many small prompts add up to a long stall.
            prompt, reply_format = await _render(given_prompt, given, model)
            if reply_format.thinking not in all_params:
                all_params[reply_format.thinking] = await _params_with_grammar(given, reply_format)
            params = all_params[reply_format.thinking]
            token_ids = await _tokenize(prompt, given, model)
            num_items = len(token_ids) * given.n + len(params.logit_bias) + len(prediction)
            add_prompt = partial(builder.add_prompt, token_ids, params, reply_format, prediction)
            await off_loop_if(num_items > MAX_INLINE_ITEMS, add_prompt)
        return Generation(
            builder.choices, model, given.info, reservation, self._service, self._metrics
        )

    async def count_tokens(self, given: GenerationInput) -> int:
        """Return the length of the one conversation's prompt, which need not fit the context."""
        model = await self._resolver.resolve(given.model, given.info, given.user)
        (conversation,) = given.prompts
        text, _ = await _render(conversation, given, model)
        assert isinstance(text, str)
        token_ids = await model.encode_any_length(text, "messages", add_special_tokens=False)
        return len(token_ids)


async def _render(
    prompt: Prompt, given: GenerationInput, model: ResolvedModel
) -> tuple[str | Sequence[int], ReplyFormat]:
    """Turn a conversation into text, and say what the reply to the prompt is to look like."""
    if isinstance(prompt, Conversation):
        is_large = given.info.is_large
        return await model.chat.render(prompt, given.tool_choice, given.schema, is_large=is_large)
    return prompt, ReplyFormat(vocabulary=model.tokenizer.vocabulary, schema=given.schema)


async def _params_with_grammar(given: GenerationInput, reply_format: ReplyFormat) -> SamplingParams:
    """Return the sampling parameters, with a checked grammar if the reply needs one."""
    if not reply_format.has_grammar:
        return given.params
    if given.params.ignore_eos:
        raise RequestError(
            "ignore_eos cannot be used with a response format or tools", "ignore_eos"
        )

    grammar = await off_loop_if(given.info.is_large, reply_format.grammar)
    await check_grammar_async(grammar, reply_format.grammar_param)
    return await off_loop_if(given.info.is_large, partial(replace, given.params, grammar=grammar))


async def _tokenize(
    prompt: str | Sequence[int], given: GenerationInput, model: ResolvedModel
) -> Sequence[int]:
    if isinstance(prompt, str):
        prompt = await model.encode(
            prompt, given.prompt_param, add_special_tokens=given.add_special_tokens
        )
    if num_kept := given.truncate_prompt_tokens:
        return prompt[-num_kept:] if given.truncation_side == "left" else prompt[:num_kept]
    return prompt


class _ChoiceBuilder:
    """Admits the prompts of one `GenerationInput` in turn, and makes `n` choices of each."""

    def __init__(
        self, given: GenerationInput, model: ResolvedModel, model_limits: ModelLimits
    ) -> None:
        self.choices: list[Choice] = []
        self._given = given
        self._model = model
        self._model_limits = model_limits
        self._num_prompt_logprobs = 0
        self._interned_ids: dict[int, int] = {}
        # The client's id makes an engine request traceable. The random part makes it unique,
        # also when clients repeat an id, and across ingresses.
        self._id_prefix = f"{given.info.request_id}-{secrets.token_hex(8)}"

    def add_prompt(
        self,
        token_ids: Sequence[int],
        params: SamplingParams,
        reply_format: ReplyFormat,
        prediction: Sequence[int],
    ) -> None:
        """Check a prompt against the model's limits, and add its choices."""
        self._count_prompt_logprobs(len(token_ids))
        request = admit(
            token_ids,
            params,
            self._model.adapter,
            self._model_limits,
            task=self._given.task,
            request_id=self._next_request_id(),
            cache_salt=self._given.cache_salt,
            prediction=prediction,
            clips_max_tokens=self._given.clips_max_tokens,
        )
        tenant = self._given.tenant
        request = replace(
            request, tenant=tenant.name, tenant_weight=tenant.weight, priority=self._given.priority
        )
        if self.choices:
            request = replace(request, prompt_token_ids=self._interned(request.prompt_token_ids))

        for number in range(self._given.n):
            if number:
                request = replace(request, id=self._next_request_id(), choice=number)
            processor = reply_format.output_processor(request, self._given.text_options)
            self.choices.append(
                Choice(len(self.choices), request, processor, reply_format.parser())
            )

    def _next_request_id(self) -> str:
        return f"{self._id_prefix}-{len(self.choices)}"

    def _count_prompt_logprobs(self, num_tokens: int) -> None:
        num_alternatives = self._given.params.prompt_logprobs
        if num_alternatives is None:
            return
        self._num_prompt_logprobs += num_tokens * self._given.n * (num_alternatives + 1)
        if self._num_prompt_logprobs > limits.MAX_PROMPT_LOGPROBS:
            most = f"{limits.MAX_PROMPT_LOGPROBS} log-probabilities of prompts"
            raise RequestError(f"one reply may hold {most}; send fewer prompts", "logprobs")

    def _interned(self, token_ids: Sequence[int]) -> tuple[int, ...]:
        """Use one object for each distinct id, which makes many long prompts a fifth the size."""
        return tuple(map(self._interned_ids.setdefault, token_ids, token_ids))
