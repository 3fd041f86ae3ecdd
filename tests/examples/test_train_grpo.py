"""The example of training, with TRL's whole trainer against `lora-serve serve`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.server import serving
from tests.tiny import make_adapter, make_model

TRAIN = Path(__file__).parents[2] / "examples" / "train_grpo.py"
# A command line for vLLM, as a trainer's own manual would give it.
FLAGS = "--enable-lora --max-lora-rank 8 --logprobs-mode processed_logprobs --max-model-len 1k"


def train(server, model, output, start):
    """Return how far trainer and server differed on the first step, which is on-policy."""
    command = [sys.executable, TRAIN, output, "--url", server.url, "--model", model]
    command += ["--start", start, "--steps", "3"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output(command, text=True, env=os.environ | offline)
    print(printed)
    assert "step 3:" in printed
    return float(re.search(r"^step 1: .*on-policy, .* within (\S+)", printed, re.M)[1])


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
def test_trainer_and_server_agree_and_a_second_run_works(tmp_path):
    model = make_model(tmp_path / "model", max_position_embeddings=1024)
    # A new adapter is the base model until its first step, and agreeing on that would prove little.
    starts = [make_adapter(tmp_path / f"start-{seed}", model, seed) for seed in (1, 2)]
    runs = tmp_path / "runs"
    runs.mkdir()
    with serving(model, "--adapter-dir", runs, *FLAGS.split()) as server:
        for start in starts:
            assert train(server, model, runs / "brief", start) < 1e-3
            assert server.models() <= {"base", "brief"}
        assert server.bits("brief") != server.bits("base")
        weights = "adapter_model.safetensors"
        assert (runs / "brief" / weights).read_bytes() != (starts[-1] / weights).read_bytes()
        assert server.log.count("change nothing here") == 1
