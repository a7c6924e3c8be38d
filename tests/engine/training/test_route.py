from types import SimpleNamespace

import psutil
import pytest
import torch.distributed as dist

from leanseg.engine.training import route

CARDS = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "ib0": "10.0.0.5"}


@pytest.mark.parametrize(
    ("master", "seen_by_other", "chosen"),
    [
        ("10.0.0.9", "127.0.1.1", "ib0"),
        ("127.0.1.1", "10.0.0.5", "ib0"),  # the master itself, by Debian's /etc/hosts
        ("127.0.0.1", "127.0.0.1", None),
    ],
)
def test_gloo_gets_the_interface_that_leads_to_the_master(
    monkeypatch, master, seen_by_other, chosen
):
    cards = {name: [SimpleNamespace(address=address)] for name, address in CARDS.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: cards)
    routes = {"10.0.0.9": CARDS["ib0"], "10.0.0.5": CARDS["ib0"]}
    monkeypatch.setattr(route, "_own_address_towards", routes.get)
    store = dist.HashStore()
    store.set("leanseg/master/1", seen_by_other)
    assert route.interface_to_master(store, 0, 2, master) == chosen
    assert store.get("leanseg/master/0").decode() == master


def test_the_route_to_this_machine_is_its_own():
    assert route._own_address_towards("127.0.0.1") == "127.0.0.1"
