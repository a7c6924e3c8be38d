"""Chooses the network interface on which the ranks of several machines reach each other."""

import ipaddress
import socket
from typing import Any

import psutil


def interface_to_master(store: Any, rank: int, ranks: int, master: str) -> str | None:
    """gloo would listen wherever the host's own name resolves to, which is often loopback.

    The master's name may do so too on its own machine, whose ranks then take the address that
    the others know it by. None if no rank knows it by any other.
    """
    address = str(socket.getaddrinfo(master, None, type=socket.SOCK_DGRAM)[0][4][0])
    store.set(f"leanseg/master/{rank}", address)
    others = (store.get(f"leanseg/master/{other}").decode() for other in range(ranks))
    while ipaddress.ip_address(address).is_loopback:
        if not (address := next(others, "")):
            return None
    own = _own_address_towards(address)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            return name
    return None


def _own_address_towards(address: str) -> str:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # looks up the route, and sends nothing
        return str(probe.getsockname()[0])
