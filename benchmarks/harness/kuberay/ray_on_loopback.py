"""Ray's command line, for a node whose address is 127.0.0.1.

The variable that keeps Ray on loopback also has `ray start` refuse to join a cluster. Without it,
a node takes the machine's outward address. The processes that this one starts keep the variable.
"""

from ray._private import ray_constants, services
from ray.scripts.scripts import main

if __name__ == "__main__":
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.node_ip_address_from_perspective = lambda address: "127.0.0.1"
    main()
