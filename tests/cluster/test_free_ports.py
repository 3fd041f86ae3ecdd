"""The ports that a server picks for Serve's proxies, seconds before they are bound."""

import socket

from lora_serve.cluster.launch import embedded

FIRST_EPHEMERAL_PORT = 32768
"""Linux's default. Other systems start higher."""


def test_the_system_would_give_none_of_them_to_another_socket_meanwhile():
    ports = embedded.free_ports(50)
    assert len(set(ports)) == 50
    assert max(ports) < FIRST_EPHEMERAL_PORT


def test_a_port_in_use_is_passed_over(monkeypatch):
    taken, free = embedded.free_ports(2)
    monkeypatch.setattr(embedded, "_UNASSIGNED_PORTS", [taken, free])
    with socket.create_server(("127.0.0.1", taken)):
        assert embedded.free_ports(2) == [free]
