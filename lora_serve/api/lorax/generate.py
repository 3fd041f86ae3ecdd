"""POST /, /generate and /generate_stream."""

from fastapi import Response

from lora_serve.api.context import Context
from lora_serve.api.http.routes import Routes
from lora_serve.api.lorax.formatter import LoraxFormatter
from lora_serve.api.lorax.protocol import GenerateParameters, GenerateRequest
from lora_serve.api.reply import reply
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.errors import RequestError
from lora_serve.serving.inputs import AdapterSum, GenerationInput, ModelRef, RequestInfo

PATHS = ("/", "/generate", "/generate_stream")


def add_routes(routes: Routes, context: Context) -> None:
    async def run(
        request: GenerateRequest, info: RequestInfo, *, stream: bool, in_array: bool = False
    ) -> Response:
        given = _generation_input(request, info, stream=stream)
        generation = await context.pipeline.prepare(given)
        formatter = LoraxFormatter(request, generation, in_array=in_array)
        return await reply(generation, formatter, stream=stream)

    async def generate_either(request: GenerateRequest, info: RequestInfo) -> Response:
        """Give a stream, or a whole reply in an array. This is what lorax-client calls."""
        return await run(request, info, stream=request.stream, in_array=True)

    async def generate(request: GenerateRequest, info: RequestInfo) -> Response:
        """Give LoRAX's whole reply."""
        return await run(request, info, stream=False)

    async def generate_stream(request: GenerateRequest, info: RequestInfo) -> Response:
        """Give LoRAX's stream, with an event for each token."""
        return await run(request, info, stream=True)

    routes.add_post("/", GenerateRequest, generate_either)
    routes.add_post("/generate", GenerateRequest, generate)
    routes.add_post("/generate_stream", GenerateRequest, generate_stream)


def _generation_input(
    request: GenerateRequest, info: RequestInfo, *, stream: bool
) -> GenerationInput:
    parameters = request.parameters
    if stream and parameters.decoder_input_details:
        raise RequestError("decoder_input_details cannot be streamed", "decoder_input_details")
    response_format = parameters.response_format
    return GenerationInput(
        info=info,
        model=_model_ref(parameters),
        prompts=[request.inputs],
        prompt_param="inputs",
        params=_sampling_params(parameters, stream=stream),
        truncate_prompt_tokens=parameters.truncate,
        schema=response_format.definition if response_format else None,
    )


def _model_ref(parameters: GenerateParameters) -> ModelRef:
    merged = parameters.merged_adapters
    if merged is None:
        return parameters.adapter_id
    if parameters.adapter_id:
        raise RequestError("give adapter_id or merged_adapters, not both", "adapter_id")
    scales = list(zip(merged.ids, merged.weights, strict=True))
    return AdapterSum(scales, "merged_adapters")


def _sampling_params(parameters: GenerateParameters, *, stream: bool) -> SamplingParams:
    """Return greedy parameters, unless a setting that only sampling reads is given, as in LoRAX."""
    samples = (
        parameters.do_sample
        or parameters.temperature != 1
        or parameters.top_k != 0
        or parameters.top_p != 1
    )
    reports_tokens = stream or parameters.details or parameters.decoder_input_details
    return SamplingParams(
        max_tokens=parameters.max_new_tokens,
        temperature=parameters.temperature if samples else 0.0,
        top_k=parameters.top_k,
        top_p=parameters.top_p,
        repetition_penalty=parameters.repetition_penalty,
        seed=parameters.seed,
        stop=tuple(parameters.stop),
        ignore_eos=parameters.ignore_eos_token,
        logprobs=parameters.return_k_alternatives if reports_tokens else None,
        prompt_logprobs=0 if parameters.decoder_input_details else None,
    )
