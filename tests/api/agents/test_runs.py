"""The agents' own loops, from the question through a tool to the answer."""

import agents
import pytest
from pydantic import BaseModel

from tests.api.agents.common import (
    CUT_CALL,
    EVERY_PART,
    THOUGHT,
    call_of,
    last_prompt,
    say_in_turn,
)
from tests.api.agents.runs import run_agent, run_tool_runner

pytestmark = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

ANSWER = f"{THOUGHT}Snow in both."


def assert_whole_history(server):
    prompt = last_prompt(server)
    assert f"<think>Two cities.</think>Looking.{call_of('Oslo')}{call_of('Lima')}" in prompt
    assert prompt.index("snowing in Oslo") < prompt.index("snowing in Lima")


def test_an_agent_calls_tools_and_finishes(server, stream):
    say_in_turn(server.service, EVERY_PART, ANSWER)
    cities, answer = run_agent(server.url, "poet", stream=stream)
    assert (sorted(cities), answer) == (["Lima", "Oslo"], "Snow in both.")
    assert_whole_history(server)


def test_the_tool_runner_calls_tools_and_finishes(server, anthropic_sdk, stream):
    """It first asks for a thread on the server, and goes on without one."""
    say_in_turn(server.service, EVERY_PART, ANSWER)
    cities, answer = run_tool_runner(anthropic_sdk, "poet", stream=stream)
    assert (sorted(cities), answer) == (["Lima", "Oslo"], "Snow in both.")
    assert_whole_history(server)


def test_an_agent_hands_off_to_one_with_an_output_type(server, stream):
    class Sky(BaseModel):
        is_clear: bool

    handoff = '<tool_call>\n{"name": "transfer_to_judge", "arguments": {}}\n</tool_call>'
    say_in_turn(server.service, call_of("Oslo"), handoff, '{"is_clear": false}')
    judge = agents.Agent(name="judge", output_type=Sky)
    run = run_agent(server.url, "poet", stream=stream, handoffs=[judge])
    assert run == (["Oslo"], Sky(is_clear=False))


def test_an_agent_runs_no_cut_call_and_goes_on(server, stream):
    say_in_turn(server.service, CUT_CALL, call_of("Lima"), ANSWER)
    assert run_agent(server.url, "poet", stream=stream) == (["Lima"], "Snow in both.")


def test_an_agent_takes_no_cut_reply_for_an_answer(server, stream):
    with pytest.raises(agents.ModelBehaviorError, match="max_output_tokens"):
        run_agent(server.url, "poet", stream=stream, max_tokens=2)
