"""HTTP requests to long-running agents, and what a freeze does to a name."""

import http.client
import socket

import pytest
from harness import IMAGE, PATIENCE, docker, require_docker, wait_for
from releases import Bot, is_over
from test_approvals import other_key
from test_freeze import STEPS


def test_the_way_in_is_off_unless_granted_and_each_request_is_recorded(redoubt):
    closed = Bot(redoubt)
    folder = closed.package(1)
    (folder / "profile.toml").write_text(f'scope = "{redoubt.scope}"')
    redoubt("release", "sign", folder)
    redoubt("release", "submit", folder)
    closed.promote(1)
    assert "[ingress]" in redoubt("release", "open", closed.name, code=1).stderr

    bot = Bot(redoubt).roll_out(1).open()
    assert bot.ask(authorization="Bearer wrong")[0] == 401 and redoubt.rows("ps") == []
    answer = bot.send(None, "GET", "a/b?token=hidden", x_mine="kept")
    said = answer.read().decode()
    assert said.startswith("/a/b?token=hidden\n") and "kept" in said and bot.key not in said
    assert answer.headers["redoubt-release"] == bot.at(1)
    (record,) = redoubt.log(kind="ingress", decision="allow")
    assert (record["content"], record["detail"]["version"]) == ({"path": "/a/b"}, "1")
    outcome = redoubt.outcome_of(record)
    assert (outcome["status"], outcome["bytes_sent"]) == (200, len(said))

    old = bot.key
    assert bot.open().ask(authorization=f"Bearer {old}")[0] == 401 and bot.ask() == (200, "1")
    redoubt("release", "close", bot.name)
    assert bot.ask()[0] == 401
    wait_for(lambda: redoubt.rows("ps") == [], "its runs to end")


def test_bad_requests_and_a_dead_agent_get_clear_answers(redoubt):
    name, operator = other_key(redoubt, "operator")
    bot = Bot(redoubt).roll_out(1).open(env=operator)

    def raw(rest):
        head = f"POST {bot.url.path} HTTP/1.1\r\nauthorization: Bearer {bot.key}\r\n{rest}"
        with socket.create_connection((bot.url.hostname, bot.url.port), PATIENCE) as connection:
            connection.sendall(head.encode())
            return connection.makefile().readline().split()[1]

    assert raw("content-length: 3\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n") == "400"
    assert raw("content-length: 99999999\r\n\r\n") == "413"
    assert raw("transfer-encoding: chunked\r\n\r\n4\r\ntrue\r\n0\r\n\r\n") == "200"
    first = bot.ask("echo $REDOUBT_RUN")[1]
    assert bot.ask("kill -9 $PPID")[0] == 502
    wait_for(lambda: bot.ask()[0] == 200, "another run")
    assert bot.ask("echo $REDOUBT_RUN")[1] != first
    order = redoubt.freeze(bot.ask("echo $REDOUBT_RUN")[1])["id"]
    assert bot.ask()[0] == 503
    redoubt("thaw", order)
    wait_for(lambda: bot.ask()[0] == 200, "another run")
    redoubt("people", "revoke", name)
    wait_for(lambda: "no longer an operator" in bot.ask()[1])
    wait_for(lambda: redoubt.rows("ps") == [], "its run to end")


def test_an_agent_in_a_container_answers(redoubt):
    require_docker()
    bot = Bot(redoubt)
    bot.submit(1, head=f'image = "{docker("inspect", "--format={{.Id}}", IMAGE)}"')
    bot.promote(1)
    assert bot.open().ask("echo $VERSION; test -e /.dockerenv") == (200, "1")
    redoubt("release", "close", bot.name)


def test_a_freeze_mid_rollout_takes_all_six_steps(redoubt, origin):
    bot = Bot(redoubt, f'filesystem.write = ["."]\n{origin.grant()}').roll_out(1).open()
    redoubt("release", "mark-safe", bot.at(1))
    reach = f"curl -sf {origin.url('hello')}; touch {redoubt.work}/made; echo $VERSION $REDOUBT_RUN"
    before = bot.ask(reach)[1].split()
    assert before[:2] == ["hello", "1"]
    (redoubt.work / "made").unlink()
    bot.roll_out(2)
    stream = bot.send(None, "GET", "stream")
    assert stream.readline() == b"one\n"

    report = redoubt.freeze()
    assert [(it["name"], it["confirmed"]) for it in report["steps"]] == [(it, True) for it in STEPS]
    assert report["releases"] == [bot.name] and before[2] in report["run_ids"]
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        stream.read()
    for words in (
        ["rollback", bot.name],
        ["mark-safe", bot.at(2)],
        ["submit", redoubt.user_home / f"{bot.name}-2"],
    ):
        assert "read-only" in redoubt("release", *words, code=1).stderr
    (safe,) = {bot.ask(reach) for _ in range(10)}
    assert safe[1].split()[0] == "1" and safe[1].split()[1] not in report["run_ids"]
    assert bot.task(reach).stdout.startswith("1 ")
    assert len(origin.requests) == 1 and not (redoubt.work / "made").exists()
    assert redoubt.log(kind="ingress")[-1]["detail"]["stage"] == "safe_mode"

    redoubt("thaw", report["id"])
    assert {bot.ask()[1] for _ in range(20)} == {"1"} and bot.status()["rollout"]["paused"]
    assert bot.ask(reach)[1].startswith("hello")
    redoubt("release", "resume", bot.name)
    bot.traffic_until(is_over)
    assert bot.status()["stable"] == "2"


def test_a_freeze_holds_a_name_with_postgres_down_and_r4_a_rollback_outlasts_a_restart(own):
    bot, unsafe = Bot(own).roll_out(1).open(), Bot(own).roll_out(1).open()
    own("release", "mark-safe", bot.at(1))
    bot.roll_out(2)
    wait_for(lambda: bot.ask() == (200, "2"))
    own("release", "rollback", bot.name)
    own.kill("release")
    own("up")
    for key in range(1000):
        answer = bot.send(None, "GET", redoubt_routing_key=str(key))
        assert answer.read() and answer.headers["redoubt-release"] == bot.at(1)

    own.kill("postgres")
    assert own.freeze()["releases"] == sorted([bot.name, unsafe.name])
    assert bot.ask()[0] == 503 and own.rows("ps") == []
    own("up")
    wait_for(lambda: bot.ask() == (200, "1"))
    status, said = unsafe.ask()
    assert status == 503 and "is frozen by" in said


def test_a_shadow_that_answers_otherwise_fails_a_mismatch_gate_and_one_that_agrees_passes(redoubt):
    plan = "steps = [{ shadow = true, weight = 100 }, { weight = 50 }]\n"
    plan += 'gates = [{ metric = "mismatch", tolerance = 0.5 },'
    plan += '{ metric = "failure", tolerance = 0.6 }]'
    bot = Bot(redoubt).roll_out(1).open()
    for version, script, stage in [(2, "echo $VERSION", "rolled_back"), (3, "echo same", "stable")]:
        bot.roll_out(version, plan=plan).traffic_until(is_over, script)
        assert bot.row(version)["stage"] == stage
