"""The public surface of the code that is installed, as plain data."""

import argparse
import dataclasses
import inspect

from prometheus_client.parser import text_string_to_metric_families

import lora_serve
from lora_serve.cli import build_parser
from lora_serve.config import ServerConfig


def describe_surface(http):
    """Every public name, by kind. `http` is a client of a server that has answered a request."""
    document = http.get("/openapi.json").json()
    return {
        "routes": sorted(_routes(document)),
        "parameters": sorted(_parameters(document)),
        "metrics": sorted(_metrics(http.get("/metrics").text)),
        "flags": sorted(_flags(build_parser())),
        "settings": sorted(ServerConfig.model_fields),
        "python": sorted(set(_python_names())),
    }


def _routes(document):
    return {
        f"{method.upper()} {path}"
        for path, methods in document["paths"].items()
        for method in methods
    }


def _parameters(document):
    """Each route's body fields, nested ones too, whatever their schemas are called."""

    def fields(schema, prefix):
        if "$ref" in schema:
            schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        for name, field in schema.get("properties", {}).items():
            yield prefix + name
            yield from fields(field, f"{prefix}{name}.")
        for inner in (*schema.get("anyOf", ()), schema.get("items")):
            if inner:
                yield from fields(inner, prefix)

    return {
        name
        for path, methods in document["paths"].items()
        if "post" in methods
        for content in methods["post"].get("requestBody", {}).get("content", {}).values()
        for name in fields(content["schema"], f"{path} ")
    }


def _metrics(text):
    samples = (
        sample for family in text_string_to_metric_families(text) for sample in family.samples
    )
    return {
        f"{sample.name} {label}".strip() for sample in samples for label in ("", *sample.labels)
    }


def _flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _flags(command)
            continue
        for flag in action.option_strings or [action.dest.upper()]:
            yield f"{parser.prog} {flag}"
            yield from (f"{parser.prog} {flag} {choice}" for choice in action.choices or ())


def _python_names():
    yield from lora_serve.__all__
    for kind in (lora_serve.SamplingParams, lora_serve.Completion):
        yield from (f"{kind.__name__}.{field.name}" for field in dataclasses.fields(kind))
        yield from (f"{kind.__name__}.{name}" for name in dir(kind) if not name.startswith("_"))
    for method in ("__init__", "generate", "chat", "close"):
        parameters = inspect.signature(getattr(lora_serve.LLM, method)).parameters
        yield from (f"LLM.{method} {position} {name}" for position, name in enumerate(parameters))
