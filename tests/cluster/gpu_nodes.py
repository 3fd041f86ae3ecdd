"""A script: a head and two nodes that declare two GPUs and three, until it is killed."""

import signal
import sys
from pathlib import Path

from ray.cluster_utils import Cluster

from lora_serve.cluster.ray_compat import without_autoscaler, without_dashboard

with without_dashboard(), without_autoscaler():
    cluster = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 1, "object_store_memory": 2**27}
    )
for gpus in (2, 3):
    cluster.add_node(num_cpus=1, num_gpus=gpus, object_store_memory=2**27)
Path(sys.argv[1]).write_text(cluster.address)
signal.pause()
