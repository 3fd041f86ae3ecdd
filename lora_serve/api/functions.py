"""The functions that a request offers to the model, and its earlier calls, in any protocol."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from lora_serve.api.http.body import count_nodes
from lora_serve.api.http.request_model import RequestModel
from lora_serve.errors import RequestError
from lora_serve.serving import limits
from lora_serve.text.tokenizer import Json
from lora_serve.text.tool_calls import Function

FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,256}$")]
ONLY_FUNCTIONS = "only functions that the client runs are served, and no hosted tool"
"""Why any other tool is refused."""

_SHOWN_FIELDS = {"name", "description", "parameters", "strict"}


class FunctionDefinition(RequestModel):
    """A function, and the JSON schema of its arguments."""

    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def as_function(self) -> Function:
        return Function(self.name, self.parameters, self.strict)

    def as_tool(self) -> Json:
        """Return what the chat template gets, which is the same in every protocol."""
        function = self.model_dump(include=_SHOWN_FIELDS, exclude_unset=True)
        return {"type": "function", "function": function}


def check_arguments(messages: Sequence[Json], param: str) -> None:
    """Refuse earlier calls whose arguments, once parsed, would be larger than a body may be.

    `param` is the request's field that the messages came in.
    """
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    num_nodes = 0
    for function in (call["function"] for call in calls):
        if not isinstance(function["arguments"], str):
            continue
        num_nodes += count_nodes(function["arguments"].encode())
        if num_nodes > limits.MAX_JSON_NODES:
            most = f"{limits.MAX_JSON_NODES} arrays, objects and strings"
            raise RequestError(f"the arguments of the tool calls have more than {most}", param)
