"""The reference names everything that the code accepts or exports."""

from pathlib import Path

from lora_serve.api.anthropic.protocol import MessagesRequest
from lora_serve.api.lorax.protocol import GenerateParameters
from lora_serve.api.openai.chat import ChatCompletionRequest
from lora_serve.api.openai.classify import ClassifyRequest
from lora_serve.api.openai.completions import CompletionRequest
from lora_serve.api.openai.responses.protocol import ResponseRequest

DOCS = Path(__file__).parents[2] / "docs"


def missing(page, names):
    text = (DOCS / page).read_text()
    return [name for name in names if f"`{name}`" not in text]


def test_parameters():
    assert (
        missing("api.md", ChatCompletionRequest.model_fields | CompletionRequest.model_fields) == []
    )
    assert missing("agents.md", ResponseRequest.model_fields | MessagesRequest.model_fields) == []
    assert missing("classifiers.md", ClassifyRequest.model_fields) == []
    assert missing("migrating.md", GenerateParameters.model_fields) == []


def test_routes(scripted):
    paths = scripted.http.get("/openapi.json").json()["paths"]
    assert (
        missing("api.md", [f"{method.upper()} {path}" for path in paths for method in paths[path]])
        == []
    )


def test_metrics(scripted):
    lines = scripted.http.get("/metrics").text.splitlines()
    names = [
        line.split()[2].removeprefix("lora_serve_") for line in lines if line.startswith("# TYPE")
    ]
    assert names
    assert missing("operations.md", names) == []
