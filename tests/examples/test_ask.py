import subprocess
import sys
from pathlib import Path

from tests.commands.bench.mock_server import running

ASK = Path(__file__).parents[2] / "examples" / "ask.py"


def test_every_model_gets_the_question_and_its_answer_is_printed_under_its_name():
    with running() as server:
        printed = subprocess.check_output(
            [sys.executable, ASK, "Tea?", "--url", f"{server.url}/v1"], text=True
        )
    assert printed == "".join(
        f"[{model['id']}]\n{model['id']} heard Tea?\n\n" for model in server.models
    )
