"""The file through which a replica's workers find each other is removed while they still run."""

import shutil
import subprocess
import sys

import pytest

POLLING_WORKER = """
import datetime, sys, torch
from lora_serve.model.distributed import init_tp_group

tp_group = init_tp_group(sys.argv[1], int(sys.argv[2]), 2, torch.device("cpu"))
print(int(tp_group.all_reduce(torch.ones(1))), flush=True)
input()
store = torch.distributed.distributed_c10d._get_default_store()
store.set_timeout(datetime.timedelta(seconds=2))
print(store.check(["exception_dump"]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="NCCL runs on Linux alone")
def test_the_store_can_be_polled_as_nccl_does_after_its_folder_is_gone(tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    command = [sys.executable, "-c", POLLING_WORKER, scratch / "ranks"]
    workers = [
        subprocess.Popen([*command, rank], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        for rank in ("0", "1")
    ]
    try:
        for worker in workers:
            assert worker.stdout.readline() == "2\n"
        shutil.rmtree(scratch)
        for worker in workers:
            output, _ = worker.communicate("\n", timeout=60)
            assert output == "False\n"
    finally:
        for worker in workers:
            worker.kill()
