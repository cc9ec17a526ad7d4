"""Prefill and decode pools, against workers that follow the contract."""

import json
import threading

import pytest

from support.routers import Router, ScriptedWorker, error
from support.servers import eventually

pytestmark = pytest.mark.xdist_group("route-pools")

PATH = "/v1/completions"


@pytest.fixture(scope="module")
def running():
    flags = "--peer-key", "friend", "--max-local-prefill", "48", "--prefill-policy", "least-loaded"
    with (
        ScriptedWorker("prefill") as p,
        ScriptedWorker("prefill") as q,
        ScriptedWorker("decode", "friend") as d,
        ScriptedWorker("decode", "friend") as e,
        Router(*flags, key="sesame", prefill=[p, q], decode=[d, e]) as router,
    ):
        yield router, p, q, d, e


@pytest.fixture
def pools(running):
    router, *workers = running
    for worker in workers:
        worker.reset()
    router.wait_for(*workers)
    for worker in workers[2:]:
        eventually(lambda worker=worker: len(worker.peers) == 2)
        worker.wait_for_checks(2)
    return running


def complete(router, **headers):
    return router.http.post(PATH, json={}, headers=headers).raise_for_status().json()


def test_the_request_goes_whole_to_a_decode_worker_with_only_the_routers_headers(pools):
    router, p, q, d, e = pools
    body = '{ "prompt" : "é",\n"unknown": 1.0 }'.encode()
    forged = {"X-Plait-Prefill": e.url, "X-PLAIT-Peer-Key": "x", "x_plait_local_prefill": "9"}
    router.http.post(PATH, content=body, headers=forged | {"X-Session-ID": "s"}).raise_for_status()
    (got,) = d.got() + e.got()
    assert got.body == body and not p.got() + q.got()
    ours = sorted(
        (name.lower(), value) for name, value in got.headers.items() if "plait" in name.lower()
    )
    assert ours[0] == ("x-plait-local-prefill", "48")
    assert ours[1:] in ([("x-plait-prefill", p.url)], [("x-plait-prefill", q.url)])
    assert (got.headers["X-Session-ID"], got.headers["Authorization"]) == ("s", "Bearer sesame")
    for asked in d.got("/v1/cache/match") + e.got("/v1/cache/match"):
        assert "plait" not in str(asked.headers).lower()


def test_each_pool_has_its_own_policy(pools):
    router, p, q, *_ = pools
    replies = [complete(router, **{"X-Session-ID": "one"}) for _ in range(4)]
    assert len({reply["by"] for reply in replies}) == 1
    assert sorted(reply["prefill"] for reply in replies) == sorted([p.url, q.url] * 2)


def test_a_prefill_worker_is_loaded_until_the_first_token(pools):
    def slow(exchange):
        exchange.stream()
        cue.wait()
        exchange.more({"token": 1})
        exchange.hang()

    def load(*workers):
        return sum(router.figure("worker_load", one) for one in workers)

    (router, p, q, d, e), cue = pools, threading.Event()
    d.routes[PATH] = e.routes[PATH] = slow
    with router.connect("{}") as connection:
        (first,) = eventually(lambda: d.got() + e.got())
        assert (load(p, q), load(d, e)) == (1, 1)
        d.routes[PATH], e.routes[PATH] = d.complete, e.complete
        assert first.headers["X-Plait-Prefill"] not in {complete(router)["prefill"] for _ in "ab"}
        cue.set()
        assert connection.recv(100).startswith(b"HTTP/1.1 200")
        assert (load(p, q), load(d, e)) == (0, 1)
    eventually(lambda: load(d, e) == 0)


def test_a_restarted_decode_worker_is_told_its_peers_again_and_only_then(pools):
    _, p, q, d, e = pools
    d.seen, e.seen = [], []
    d.peers = []
    (registration,) = eventually(lambda: d.got("/v1/peers"))
    assert json.loads(registration.body) == {"prefill": [p.url, q.url]}
    assert registration.headers["Authorization"] == "Bearer sesame"
    d.wait_for_checks(3)
    assert len(d.got("/v1/peers")) == 1 and not e.got("/v1/peers")


def test_a_refused_peer_is_logged_once_and_not_used(pools):
    router, p, q, d, e = pools
    for worker in (d, e):
        worker.refuses, worker.peers = {p.url: "It has another model."}, []
    for worker in (d, e):
        eventually(lambda worker=worker: len(worker.got("/v1/peers")) > 3)
        assert router.log.count(f"{worker.url} refused {p.url}: It has another model.") == 1
    assert {complete(router)["prefill"] for _ in range(4)} == {q.url}


def test_a_decode_worker_that_refuses_the_key_computes_alone(pools, monkeypatch):
    router, _, _, d, e = pools
    for worker in (d, e):
        monkeypatch.setattr(worker, "peer_key", "other")
        worker.peers = []
    for worker in (d, e):
        eventually(lambda worker=worker: len(worker.got("/v1/peers")) > 3)
    assert router.log.count("answered 403: The peer key is wrong.") == 2
    assert complete(router)["prefill"] is None


def test_decode_can_serve_without_prefill_but_not_the_reverse(pools):
    def fail(*workers):
        for worker in workers:
            worker.routes["/health"] = lambda exchange: exchange.answer(503, error("Dead."))
        router.wait_for(*workers, up=False)

    router, p, q, d, e = pools
    fail(p, q)
    assert complete(router)["prefill"] is None and router.http.get("/health").is_success
    assert "plait" not in str((d.got() + e.got())[0].headers).lower()
    p.reset()
    router.wait_for(p)
    fail(d, e)
    assert "No decode worker is healthy" in router.http.get("/health").json()["error"]["message"]
