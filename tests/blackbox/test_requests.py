"""A person's signed request is good for one message, at one receiver, once."""

import secrets
import subprocess
import time
from contextlib import closing

import pytest
from cluster import Cluster, service_of
from conftest import scratch
from harness import free_port, wait_for
from rpc import Key, Launch, Service, claims_of, refusal

LOW = 'risk = "low"'


def runner_id(user):
    (runner,) = user.rows("runners", "list")
    return runner["id"]


def admitted(user):
    return [row["content"]["command"][-1] for row in user.log(kind="run", decision="allow")]


def pause_and_thaw(user):
    user("thaw", user.json("emergency_freeze", user.scope, code=None)["id"])


@pytest.fixture
def runner(redoubt):
    return Service(redoubt.home, "runner")


@pytest.fixture
def release(redoubt):
    """As the runner sees it."""
    return Service(redoubt.home, "release", redoubt.home / "keys/runner")


class TwoRunners:
    """The deployment's own runner, and one that has joined. Each has an id, an address at which
    people reach it, and a connection to `release` with its certificate."""

    def __init__(self, cluster):
        self.user, host = cluster.user, cluster.person("other-host")
        self.own_id, address = runner_id(self.user), f"127.0.0.1:{free_port()}"
        serving = host.start("runners", "join", "--address", address, stderr=subprocess.DEVNULL)
        serving.stdin.write(self.user("runners", "invite").stdout)
        serving.stdin.close()

        def joined():
            rows = self.user.rows("runners", "list")
            return [it["id"] for it in rows if it["address"] == address and it["leased"]]

        (self.joined_id,), home = wait_for(joined), self.user.home
        self.own = Service(home, "runner", address=f"unix:{cluster.socket('runner')}")
        self.joined = Service(home, "runner", address=address)
        self.as_own, self.as_joined = (
            Service(home, "release", it / "keys/runner", f"unix:{cluster.socket('release')}")
            for it in (cluster.homes / "runner", host.home)
        )


@pytest.fixture(scope="module")
def two_runners(dns):
    with scratch() as folder, Cluster(folder, dns) as cluster:
        yield TwoRunners(cluster)
        for row in cluster.user.rows("ps"):
            cluster.user("stop", row["run"])


@pytest.fixture
def two(two_runners):
    two_runners.user.scope = f"test/{secrets.token_hex(4)}"
    return two_runners


def test_c1_a_signed_launch_is_refused_with_another_message(redoubt, runner):
    asked, other = (Launch(redoubt, runner, f"touch {it}") for it in ("asked", "other"))
    assert "another message" in refusal(runner.send, "Runner/Launch", other.message, asked.jwt)
    redoubt("wait", runner.send("Runner/Launch", asked.message, asked.jwt).started.id)
    assert [it.name for it in redoubt.work.iterdir()] == ["asked"]
    assert admitted(redoubt) == ["touch asked"]


def test_c1_a_signed_launch_is_taken_once_even_by_a_runner_that_has_restarted(own):
    runner = Service(own.home, "runner")
    launch = Launch(own, runner, "echo ran >>count")
    request = ("Runner/Launch", launch.message, launch.jwt)
    own("wait", runner.send(*request).started.id)
    assert "taken already" in refusal(runner.send, *request)
    runner.channel.close()
    own.kill("runner")
    own("up")
    assert "taken already" in refusal(Service(own.home, "runner").send, *request)
    assert (own.work / "count").read_text() == "ran\n" and len(admitted(own)) == 1


def test_c1_a_launch_is_refused_at_another_runner_than_it_names(two):
    for named, right, wrong in (
        (two.own_id, two.own, two.joined),
        (two.joined_id, two.joined, two.own),
    ):
        launch = Launch(two.user, right, f": {named}", to=named)
        request = ("Runner/Launch", launch.message, launch.jwt)
        assert f"signed for {named}" in refusal(wrong.send, *request)
        two.user("wait", right.send(*request).started.id)
    assert admitted(two.user) == [f": {two.own_id}", f": {two.joined_id}"]


def test_c1_a_joined_runner_is_admitted_only_with_a_launch_that_names_it(two):
    unnamed = Launch(two.user, two.own, ": unnamed")
    anothers = Launch(two.user, two.own, ": another's", to=two.own_id)
    assert "must name it" in refusal(two.joined.send, "Runner/Launch", unnamed.message, unnamed.jwt)
    for stated in (two.joined_id, two.own_id, ""):
        for launch, reason in ((unnamed, "must name it"), (anothers, "signed for")):
            assert reason in refusal(two.as_joined, "Release/Admit", **launch.admission(stated))
    assert admitted(two.user) == []
    assert two.as_own("Release/Admit", **unnamed.admission(two.own_id)).token
    two.user.run(": named", "--runner", two.joined_id)
    assert admitted(two.user) == [": unnamed", ": named"]


def test_c1_a_runner_gets_no_second_run_from_one_request(redoubt, runner, release):
    launch, own_id = Launch(redoubt, runner, "true"), runner_id(redoubt)
    first = launch.admission(own_id)
    token = release("Release/Admit", **first).token
    for again in (launch.admission(own_id), first | {"runner": "runner-other"}):
        assert "taken already" in refusal(release, "Release/Admit", **again)
    release("Release/Conclude", token=token, runner=own_id)
    for again in (first, launch.admission(own_id)):
        assert "taken already" in refusal(release, "Release/Admit", **again)
    assert [row["run"] for row in redoubt.log(kind="run", decision="allow")] == [first["run"]]


def test_c1_a_runner_cannot_put_its_own_command_or_profile_under_a_persons_name(
    redoubt, runner, release, origin
):
    asked, own_id = Launch(redoubt, runner, ": asked"), runner_id(redoubt)
    other = Launch(redoubt, runner, ": other", origin.grant())
    terms = other.terms | {"working_directory": "/other"}
    token = release("Release/Admit", **asked.admission(own_id, **terms)).token
    (record,) = redoubt.log(kind="run")
    assert record["content"] == asked.terms
    assert claims_of(token)["profile"] == claims_of(asked.terms["signature"])["digest"]
    swapped = Launch(redoubt, runner, ": asked").admission(own_id, message=other.message)
    assert "another message" in refusal(release, "Release/Admit", **swapped)
    assert admitted(redoubt) == [": asked"]


def test_c1_a_signed_resume_is_for_one_run_at_one_runner_once(redoubt, runner):
    runs = asked, other = [redoubt.detach(["sleep", "600"], profile=LOW) for _ in range(2)]
    message, anothers = (runner.message("Runner/Resume", run=it) for it in runs)
    key = Key(redoubt.home)
    jwt = key.request("Runner/Resume", message, to=runner_id(redoubt))
    elsewhere = key.request("Runner/Resume", message, to="runner-other")
    pause_and_thaw(redoubt)
    assert "another message" in refusal(runner.send, "Runner/Resume", anothers, jwt)
    assert "signed for runner-other" in refusal(runner.send, "Runner/Resume", message, elsewhere)
    runner.send("Runner/Resume", message, jwt)
    wait_for(lambda: redoubt.state_of(asked) == "running")
    pause_and_thaw(redoubt)
    assert "taken already" in refusal(runner.send, "Runner/Resume", message, jwt)
    assert [redoubt.state_of(it) for it in (asked, other)] == ["paused"] * 2


def test_c1_a_runner_cannot_use_a_resume_for_another_run_or_after_the_next_freeze(
    redoubt, runner, release
):
    own_id = runner_id(redoubt)
    asked, other = (
        release("Release/Admit", **Launch(redoubt, runner, "true", LOW).admission(own_id)).token
        for _ in range(2)
    )
    message = runner.message("Runner/Resume", run=claims_of(asked)["run"])
    jwt = Key(redoubt.home).request("Runner/Resume", message)
    request = {"authorization": jwt, "message": message, "runner": own_id}
    pause_and_thaw(redoubt)
    assert "another run" in refusal(release, "Release/Reissue", token=other, **request)
    resumed, retried = (release("Release/Reissue", token=asked, **request).token for _ in range(2))
    assert claims_of(resumed)["jti"] == claims_of(retried)["jti"] != claims_of(asked)["jti"]
    pause_and_thaw(redoubt)
    for token in (asked, resumed):
        assert "taken already" in refusal(release, "Release/Reissue", token=token, **request)
    assert len(redoubt.log(kind="resume", decision="allow")) == 1


def test_c1_a_joined_runner_cannot_resume_anothers_run(two):
    admission = Launch(two.user, two.own, "true", LOW).admission(two.own_id)
    token, key = two.as_own("Release/Admit", **admission).token, Key(two.user.home)
    message = two.own.message("Runner/Resume", run=admission["run"])
    pause_and_thaw(two.user)

    def request(**claims):
        jwt = key.request("Runner/Resume", message, **claims)
        return {"authorization": jwt, "message": message, "token": token, "runner": two.own_id}

    assert "another runner's" in refusal(two.as_joined, "Release/Reissue", **request())
    assert "signed for" in refusal(two.as_joined, "Release/Reissue", **request(to=two.own_id))
    assert two.user.log(kind="resume", decision="allow") == []
    assert two.as_own("Release/Reissue", **request()).token


def test_c1_a_request_with_no_nonce_or_digest_serves_only_to_read(redoubt, runner):
    key, run = Key(redoubt.home), redoubt.detach(["sleep", "600"])

    def bare(rpc):
        return key.sign("request", rpc=rpc, exp=int(time.time()) + 240)

    listing = bare("Runner/List")
    for ended in (False, True, True):
        listed = runner.send("Runner/List", runner.message("Runner/List", ended=ended), listing)
        assert run in [it.id for it in listed.runs]
    for rpc, message in (
        ("Runner/Stop", runner.message("Runner/Stop", run=run)),
        ("Runner/Launch", Launch(redoubt, runner, "true").message),
    ):
        halves = [key.request(rpc, message, **{lacking: None}) for lacking in ("jti", "body")]
        for jwt in (bare(rpc), *halves):
            said = refusal(runner.send, rpc, message, jwt)
            assert "needs the claims `jti` and `body`; upgrade the client" in said
    assert redoubt.state_of(run) == "running" and len(admitted(redoubt)) == 1


def test_c1_a_change_is_taken_once_by_all_replicas_and_after_their_restart(folder, dns):
    with Cluster(folder, dns, ["release-2", "ledger-2"]) as cluster:
        user, key = cluster.user, Key(cluster.user.home)

        def at(part):
            return Service(user.home, service_of(part), address=f"unix:{cluster.socket(part)}")

        def signed(service, rpc, **fields):
            message = at(service).message(rpc, **fields)
            return rpc, message, key.request(rpc, message)

        secret = {"name": "key", "scope": user.scope, "hosts": ["origin.test"]}
        requests = {
            "release": signed("release", "Secrets/Set", secret=secret, value="it-has-leaked"),
            "ledger": signed("ledger", "Ledger/Erase", query={"scope": user.scope}, reason="asked"),
        }
        for service, request in requests.items():
            at(service).send(*request)
        user("secret", "remove", "key", "--scope", user.scope)
        user.run(": kept")
        for _ in range(2):
            for service, request in requests.items():
                for part in (service, f"{service}-2"):
                    assert "taken already" in refusal(at(part).send, *request)
            cluster.restart()
        assert user.rows("secret", "list") == [] and admitted(user) == [": kept"]


def test_c1_a_runner_that_has_restarted_does_not_take_a_change_again(own):
    own.run("echo old >~/file", "--home", "work")
    with closing((runner := Service(own.home, "runner")).channel):
        message = runner.message("Runner/RemoveKept", id="home:work")
        request = "Runner/RemoveKept", message, Key(own.home).request("Runner/RemoveKept", message)
        runner.send(*request)
    own.run("test ! -e ~/file && echo new >~/file", "--home", "work")
    own.kill("runner")
    own("up")
    assert "taken already" in refusal(Service(own.home, "runner").send, *request)
    assert own.run("cat ~/file", "--home", "work").stdout == "new\n"


def test_c1_a_runner_that_has_restarted_does_not_take_an_apply_again(own):
    run = own.run("echo draft >notes.txt; echo $REDOUBT_RUN", "--review").stdout.strip()
    key = Key(own.home)
    with closing((runner := Service(own.home, "runner")).channel):
        asked = runner.message("Runner/Diff", run=run)
        changes = runner.send("Runner/Diff", asked, key.request("Runner/Diff", asked))
        message = runner.message("Runner/Apply", run=run, digest=changes.digest)
        request = "Runner/Apply", message, key.request("Runner/Apply", message)
        own("approvals", "approve", runner.send(*request).pending)
    own.kill("runner")
    own("up")
    assert "taken already" in refusal(Service(own.home, "runner").send, *request)
    assert not (own.work / "notes.txt").exists()
    own("diff", run, "--apply")
    assert (own.work / "notes.txt").read_text() == "draft\n"
