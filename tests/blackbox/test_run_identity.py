"""A run is one run, with one runner and one set of limits, whichever token it shows."""

import os
import select
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from cluster import Cluster
from harness import python, wait_for
from rpc import Key, Launch, Service, claims_of, refusal
from sites import Site, new_key
from test_approvals import PATIENT
from test_secrets import SECRET
from test_token import answer, basic, connect, issue

MAX_HELD, REMEMBERED_TOKENS = 32, 4096


def service(user, name, caller):
    return Service(user.home, name, user.home / "keys" / caller)


def admission(user, profile=""):
    return Launch(user, Service(user.home, "runner"), "true", profile).admission("runner-first")


def test_r4_an_admission_that_is_sent_again_records_one_run_with_one_token(redoubt):
    release, request = service(redoubt, "release", "runner"), admission(redoubt)
    message = release.message("Release/Admit", **request)
    with ThreadPoolExecutor(4) as pool:
        issued = list(pool.map(release.send, ["Release/Admit"] * 4, [message] * 4))
    issued.append(release.send("Release/Admit", message))
    (record,) = redoubt.log(kind="run")
    assert (record["run"], record["decision"]) == (request["run"], "allow")
    assert {claims_of(it.token)["jti"] for it in issued} == {record["detail"]["token"]}


def test_r3_only_the_runner_that_was_admitted_extends_and_concludes_a_run(redoubt):
    release = service(redoubt, "release", "runner")
    token = release("Release/Admit", **admission(redoubt)).token
    for rpc in ("Release/Extend", "Release/Conclude"):
        for other in ("runner-second", ""):
            assert "another runner's" in refusal(release, rpc, token=token, runner=other)
    renewed = release("Release/Extend", token=token, runner="runner-first").token
    assert claims_of(renewed)["jti"] == claims_of(token)["jti"]
    for _ in range(2):
        release("Release/Conclude", token=renewed, runner="runner-first")
    for ended in (token, renewed):
        assert "has ended" in refusal(release, "Release/Extend", token=ended, runner="runner-first")


@pytest.mark.parametrize("ending", ["exit", "stop"])
def test_r3_the_token_of_a_run_that_has_ended_gets_no_renewal_and_no_secret(
    redoubt, origin, ending
):
    redoubt.set_secret("key", key := new_key())
    runner, (own,) = Service(redoubt.home, "runner"), redoubt.rows("runners", "list")
    launch = Launch(
        redoubt, runner, "until [ -e end ]; do sleep .05; done", origin.grant() + SECRET
    )
    run = runner.send("Runner/Launch", launch.message, launch.jwt).started
    (record,) = redoubt.log(kind="run")
    # The runner shows its token to services alone, so this makes the same one from the record.
    token = Key(redoubt.home, "keys/release/signing.key").sign(
        "run",
        jti=record["detail"]["token"],
        run=run.id,
        scope=run.scope,
        profile=record["detail"]["profile"],
        launched_by=record["actor"],
        signed_by=record["signed_by"],
        freezes=[],
        expires=record["detail"]["expires"],
    )
    as_runner, as_egress = (service(redoubt, "release", it) for it in ("runner", "egress"))
    extend = {"token": token, "runner": own["id"]}
    reveal = {"token": token, "name": "key", "host": "origin.test", "port": origin.port}
    reveal["profile"] = record["content"]["profile"]
    assert as_runner("Release/Extend", **extend).token
    assert as_egress("Secrets/Reveal", **reveal).value == key
    (redoubt.work / "end").touch() if ending == "exit" else redoubt("stop", run.id)

    def is_refused():
        try:
            as_egress("Secrets/Reveal", **reveal)
        except grpc.RpcError as error:
            return "has ended" in error.details()

    wait_for(is_refused, "the secret to be refused")
    assert "has ended" in refusal(as_runner, "Release/Extend", **extend)


class HeldRequests:
    """An agent with a token, which has as many requests held as a run may."""

    def __init__(self, user, origin):
        self.user, self.origin, self.connections = user, origin, []
        self.issued = issue(user, f"{PATIENT}{origin.grant()}approval = true")
        self.claims = claims_of(self.issued["token"])
        self.key = Key(user.home, "keys/release/signing.key")
        for _ in range(MAX_HELD):
            self.request(self.issued["token"])
        wait_for(lambda: len(user.approvals("pending")) == MAX_HELD, "each to be held")
        self.assert_full(self.issued["token"])

    def request(self, token):
        self.connections.append(connect(self.issued))
        url = self.origin.url(f"hello?{len(self.connections)}")
        self.connections[-1][0].sendall(f"GET {url} HTTP/1.1\r\n{basic(token)}\r\n".encode())
        return self.connections[-1]

    def assert_full(self, token):
        connection, reader = self.request(token)

        def held():
            return len(self.user.approvals("pending"))

        wait_for(lambda: select.select([connection], [], [], 0.1)[0] or held() > MAX_HELD)
        assert held() == MAX_HELD
        # The door's own refusal: `release` has a bound too, once the door has read it all.
        assert b"too many of this run's calls wait for approval" in answer(reader)[2]


@pytest.fixture
def held(own, origin):
    held = HeldRequests(own, origin)
    yield held
    for connection, reader in held.connections:
        reader.close()
        connection.close()


def test_r1_a_renewed_token_shares_its_runs_limits(held):
    later = held.claims | {"expires": held.claims["expires"] + 60}
    held.assert_full(held.key.sign("run", **later))


def test_r1_a_runs_limits_outlast_the_doors_memory_of_tokens(own, held):
    egress = service(own, "egress", "runner")
    (record,) = own.log(kind="token")

    def show(number):
        run = f"run-{number:012x}"
        claims = held.claims | {"jti": f"{number:016x}", "run": run, "scope": f"others/{run}"}
        opening = {"token": held.key.sign("run", **claims), "profile": record["content"]["profile"]}
        egress.open("Egress/Carry", open=opening)

    show(0)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(show, range(1, REMEMBERED_TOKENS + 64)))
    held.assert_full(held.issued["token"])


KEEP_ALIVE = """
    import http.client, os, sys, urllib.parse
    proxy = urllib.parse.urlsplit(os.environ["HTTP_PROXY"])
    plain = http.client.HTTPConnection(proxy.hostname, proxy.port)
    inspected = http.client.HTTPSConnection(proxy.hostname, proxy.port)
    inspected.set_tunnel("origin.test", int(sys.argv[2]))
    targets = {plain: f"http://origin.test:{sys.argv[1]}/hello", inspected: "/hello"}
    for connection in targets:
        connection.connect()
        connection.auto_open = False
    headers = {"Authorization": "Bearer " + os.environ["KEY"]}
    print("ready")
    for _ in sys.stdin:
        for connection, target in targets.items():
            connection.request("GET", target, None, headers)
        print([connection.getresponse().read().decode() for connection in targets])
"""


def test_r2_an_open_connection_keeps_its_secret_after_its_first_token_has_expired(
    folder, dns, authority, site
):
    clock, (library,) = folder / "clock", Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    clock.write_text("+0")
    cluster = Cluster(folder, dns, settings=f'extra_ca = "{authority.root}"')
    cluster.variables = {
        "LD_PRELOAD": str(library),
        "FAKETIME_TIMESTAMP_FILE": str(clock),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    }
    with cluster, Site() as plain:
        user = cluster.user
        user.env |= cluster.variables
        user.set_secret("key", key := new_key())
        command = [*python(KEEP_ALIVE), plain.port, site.port]
        agent = user.attach(command, profile=plain.grant() + SECRET + site.grant() + SECRET)

        def fetch():
            print(file=agent.stdin, flush=True)
            return agent.stdout.readline().strip()

        def renewals():
            return len(user.log(kind="token", target="renew"))

        answers = [fetch()]
        # A token lasts a day, and is renewed once it is eight hours old.
        for step in range(1, 4):
            (folder / "next").write_text(f"+{9 * step}h")
            os.replace(folder / "next", clock)
            wait_for(lambda n=step: renewals() >= n, "a renewal")
            answers.append(fetch())
        assert answers == [str(["hello\n"] * 2)] * 4
        assert plain.seen("authorization") == site.seen("authorization") == [f"Bearer {key}"] * 4
