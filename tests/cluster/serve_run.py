"""A server from a YAML config, under `serve run`, whose ingresses can be addressed one by one."""

from contextlib import contextmanager

import yaml

from tests.cluster.server import BIN, eventually, free_port, running


def write_config(folder, port, application):
    config = {"http_options": {"host": "127.0.0.1", "port": port}, "applications": [application]}
    path = folder / "serve.yaml"
    path.write_text(yaml.dump(config))
    return path


def ingress_ports(port):
    """Return the ports among which Serve finds each ingress one of its own."""
    return range(port + 1, port + 52)


@contextmanager
def serve_run(folder, application, replicas=1, key=None):
    port = free_port()
    command = [BIN / "serve", "run", write_config(folder, port, application)]
    env = {
        "RAY_SERVE_ENABLE_DIRECT_INGRESS": "1",
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": str(ingress_ports(port)[0]),
        "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": str(ingress_ports(port)[-1]),
    }
    with running(command, port, env=env, key=key, own_ray=True) as server:
        server.wait_until_ready(replicas)
        yield server


def find_ingresses(server):
    """Map both ingresses' processes to their ports. A killed one's successor has another port."""

    def find_both():
        ports = {
            process: connection.laddr.port
            for process in server.actors("Ingress")
            for connection in process.net_connections("tcp")
            if connection.status == "LISTEN" and connection.laddr.port in ingress_ports(server.port)
        }
        return ports if len(ports) == 2 else None

    return eventually(find_both)
