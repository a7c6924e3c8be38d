"""Chooses the network interface on which the ranks of several machines reach each other."""

import ipaddress
import socket
from typing import Any

import psutil


def interface_to_master(store: Any, rank: int, ranks: int, master: str) -> str | None:
    """Names the interface that leads to the master, or None if all ranks know it as loopback.

    gloo would listen wherever the host's own name resolves to, which is often loopback. So may the
    master's name on its own machine, whose ranks then take the address that the others know.
    """
    address = str(socket.getaddrinfo(master, None, type=socket.SOCK_DGRAM)[0][4][0])
    store.set(f"leanseg/master/{rank}", address)
    others = (store.get(f"leanseg/master/{other}").decode() for other in range(ranks))
    while ipaddress.ip_address(address).is_loopback:
        if not (address := next(others, "")):
            return None
    names = {e.address: name for name, entries in psutil.net_if_addrs().items() for e in entries}
    return names.get(_own_address_towards(address))


def _own_address_towards(address: str) -> str:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # looks up the route, and sends nothing
        return str(probe.getsockname()[0])
