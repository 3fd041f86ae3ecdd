"""Whole runs of the OpenAI Agents SDK and of Anthropic's tool runner, with one tool."""

import asyncio
from typing import Literal, NamedTuple

import agents
import anthropic
import openai

agents.set_tracing_disabled(True)  # Traces would go to OpenAI.

INSTRUCTIONS = "Use the tool to find the weather. Then tell the user, in one sentence."
ASKED = "What is the weather in Oslo?"
City = Literal["Oslo", "Lima"]


class Run(NamedTuple):
    cities: list[str]
    """What the tool was called with."""
    answer: object


def weather_tool(cities):
    def weather(city: City) -> str:
        """Get the weather in a city."""
        cities.append(city)
        return f"It is snowing in {city}."

    return weather


def run_agent(url, model, *, stream, handoffs=(), **settings):
    async def final_output():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client:
            config = agents.RunConfig(
                model=agents.OpenAIResponsesModel(model, client),
                model_settings=agents.ModelSettings(temperature=0),
            )
            if not stream:
                return (await agents.Runner.run(agent, ASKED, run_config=config)).final_output
            result = agents.Runner.run_streamed(agent, ASKED, run_config=config)
            async for _ in result.stream_events():
                pass
            return result.final_output

    cities = []
    agent = agents.Agent(
        name="forecaster",
        instructions=INSTRUCTIONS,
        tools=[agents.function_tool(weather_tool(cities))],
        handoffs=list(handoffs),
        model_settings=agents.ModelSettings(**settings),
    )
    return Run(cities, asyncio.run(final_output()))


def run_tool_runner(client, model, *, stream):
    cities = []
    runner = client.beta.messages.tool_runner(
        model=model,
        max_tokens=500,
        system=INSTRUCTIONS,
        messages=[{"role": "user", "content": ASKED}],
        tools=[anthropic.beta_tool(weather_tool(cities))],
        extra_body={"temperature": 0},
        max_iterations=4,
        stream=stream,
    )
    return Run(cities, final_text(runner.until_done()))


def run_conversation(client, model, *, stream, **extra_body):
    """Have the model call the tool, and then answer without it: the loop that a user writes."""

    def reply(**tool_choice):
        fields = {
            "model": model,
            "max_tokens": 500,
            "system": INSTRUCTIONS,
            "messages": messages,
            "tools": [tool.to_dict()],
            "tool_choice": tool_choice,
            "extra_body": {"temperature": 0, **extra_body},
        }
        if not stream:
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as events:
            return events.get_final_message()

    cities = []
    tool = anthropic.beta_tool(weather_tool(cities))
    messages = [{"role": "user", "content": ASKED}]
    message = reply(type="tool", name="weather")
    assert message.stop_reason == "tool_use"
    call = message.content[-1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": tool.call(call.input)}
    messages.append({"role": "assistant", "content": message.content})
    messages.append({"role": "user", "content": [result]})
    return Run(cities, final_text(reply(type="none")))


def final_text(message):
    assert message.stop_reason == "end_turn"
    return message.content[-1].text
