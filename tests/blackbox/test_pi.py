"""The interlock under the real control plane, judged by a probe on its simulated pins."""

import json
import os
import signal

import pytest
from harness import suspend, wait_for
from rigs import Rig
from test_gateway import Agent


@pytest.fixture
def rig(redoubt):
    with Rig(redoubt) as rig:
        rig.reset()
        yield rig


def running(rig, terms=""):
    wait_for(lambda: rig.state()["observed"] == "still")
    agent = Agent(rig.user, f"{terms}\n{rig.profile}")
    assert "commanded on" in agent.call("rig__fan_start", seconds=60)
    wait_for(rig.probe.has_power, "the fan")
    return agent


def wait_until_off(rig):
    wait_for(lambda: not rig.probe.levels["fan"], "the fan's line to fall")


def recorded(rig, what):
    return [row["detail"] for row in rig.user.log(kind="device", target=what)]


@pytest.mark.parametrize(
    "fault, cause", [("near", "presence"), ("stale", "stale"), ("failed", "failed")]
)
def test_a_trip_stops_the_fan_mid_action_and_clearing_it_restarts_nothing(rig, fault, cause):
    agent = running(rig)
    assert agent.tools() == ["rig__fan_start", "rig__fan_stop", "rig__status"]
    assert not rig.probe.has_buzzed
    (rig.panel / fault).touch()
    wait_until_off(rig)
    assert rig.probe.has_buzzed and rig.trips() == [cause]
    assert "nothing is reset" in rig.user("pi", "reset", rig.id, code=1).stderr

    (rig.panel / fault).unlink()
    wait_for(lambda: not rig.state()["trips"][0]["active"])
    assert agent.call("rig__fan_start", seconds=60).startswith("Refused: ")
    rig.reset()
    wait_for(lambda: rig.state()["observed"] == "still")
    status = json.loads(agent.call("rig__status"))
    assert (status["permitted"], status["commanded"], rig.probe.starts) == (True, "off", 1)
    agent.call("rig__fan_start", seconds=60)
    wait_for(rig.probe.has_power)
    agent.finish()
    wait_until_off(rig)


def test_with_no_network_the_fan_stops_and_the_records_reach_the_ledger_later(rig):
    running(rig)
    wait_for(lambda: recorded(rig, "observation")[-1]["turning"])
    rig.switch.cut.add("pi")
    wait_until_off(rig)
    assert (rig.state()["withheld"], rig.trips()) == ("lease", [])
    (rig.panel / "near").touch()
    wait_for(lambda: rig.trips() == ["presence"] and rig.state()["observed"] == "still")
    journal = rig.device.home / "state/interlock/unrecorded.journal"
    wait_for(lambda: '"present"' in journal.read_text())
    assert recorded(rig, "sensor")[-1]["state"] == "clear"

    rig.device.end_children()
    (rig.panel / "near").unlink()
    rig.switch.cut.clear()
    rig.start()
    (present,) = wait_for(
        lambda: [it for it in recorded(rig, "sensor") if it["state"] == "present"]
    )
    (off,) = [it for it in recorded(rig, "command") if it["ended_by"] == "interlock"]
    assert off["uptime_ms"] < present["uptime_ms"] and rig.probe.starts == 1


def test_a_freeze_of_the_rig_or_of_the_run_that_started_it_stops_the_fan(rig):
    user, agent = rig.user, running(rig)
    bystander = user.detach("sleep 600")
    assert user.freeze(bystander)["devices"] == [] and rig.state()["commanded"] == "on"
    user.freeze(agent.run)
    state = rig.state()
    assert (state["commanded"], state["permitted"]) == ("off", True)

    running(rig)
    frozen = user.freeze()
    assert frozen["devices"] == [rig.id] and rig.state()["withheld"] == "freeze"
    wait_until_off(rig)
    rig.device.end_children()
    rig.start()
    rig.reset()
    assert not rig.state()["permitted"]
    user("thaw", frozen["id"])
    wait_for(lambda: rig.state()["permitted"])
    assert rig.probe.starts == 2
    assert user.freeze()["runs"] == 0


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGSTOP])
def test_g2_power_lapses_with_the_heartbeat_and_a_restart_is_safe(rig, end):
    agent = running(rig)
    suspend(rig.process.pid) if end == signal.SIGSTOP else os.kill(rig.process.pid, end)
    wait_for(lambda: not rig.probe.has_power(), "the watchdog relay to open")
    # Without that relay, the fan would run on.
    assert rig.probe.levels["fan"] == 1

    assert rig.user.freeze(f"{rig.user.scope}-other", code=4)["unconfirmed"] == []
    (silent,) = rig.user.freeze(f"{rig.user.scope}/within", code=3)["unconfirmed"]
    assert silent["id"] == rig.id and "by hand" in silent["next"]

    rig.device.end_children()
    rig.start()
    assert (rig.trips(), rig.probe.has_power()) == (["restart"], False)
    wait_for(lambda: "not been reset" in agent.call("rig__fan_start", seconds=60))
    assert rig.probe.starts == 1


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGHUP])
def test_an_interlock_that_is_asked_to_end_lowers_the_fans_line_first(rig, end):
    running(rig, "require_monitor = true")
    rig.process.send_signal(end)
    wait_until_off(rig)


def test_a_stop_that_the_gate_refuses_still_stops_the_fan(rig):
    agent = running(rig, "limits.tool_calls = 1")
    assert "rule: budget" in agent.call("rig__status") and rig.state()["commanded"] == "on"
    assert "rule: budget" in agent.call("rig__fan_stop")
    wait_for(lambda: recorded(rig, "command")[-1]["ended_by"] == "disconnected")
    assert not rig.probe.levels["fan"]


def test_a_gateway_that_hangs_leaves_no_fan_running(rig):
    running(rig)
    with rig.user.hung("gateway"):
        wait_until_off(rig)
    wait_for(lambda: rig.user.json("status")["stop"]["armed"])
    wait_for(lambda: recorded(rig, "command")[-1]["ended_by"] == "disconnected")


def test_a_freeze_is_not_confirmed_while_a_stuck_relay_turns_the_fan(rig):
    (rig.panel / "stuck").touch()
    wait_for(lambda: rig.trips() == ["stuck_relay"])
    (unconfirmed,) = rig.user.freeze(code=3)["unconfirmed"]
    assert "turns although it is commanded off" in unconfirmed["error"]


def test_only_runs_in_its_scope_reach_it_and_only_its_operators_reset_it(rig):
    user = rig.user
    assert "at most 60" in Agent(user, rig.profile).call("rig__fan_start", seconds=61)
    user.scope, own = f"{user.scope}-other", user.scope
    outsider = Agent(user, rig.profile)
    said = outsider.call("rig__fan_start", seconds=1)
    assert "serves only live runs within" in said and "started again" not in said
    assert rig.probe.starts == 0
    key = user.new_key("neighbour", ["operator"], [user.scope])
    user("pi", "reset", rig.id, env={"REDOUBT_KEY": key}, code=1)
    user.scope = own
    words = ["study", "run", "--scripted=refusing", "--rig", rig.id]
    assert "study = true" in user(*words, code=1).stderr


def test_g1_a_rig_whose_chip_is_absent_is_tripped_and_says_why(redoubt):
    pins = "[pins]\nchip = 'no-such-chip'\nfan = 17\nbuzzer = 27\nheartbeat = 22\ntachometer = 23"
    with Rig(redoubt, pins) as rig:
        assert "no GPIO chip has the label no-such-chip" in redoubt("pi", "status", rig.id).stdout
        redoubt("pi", "reset", rig.id, code=1)
        assert "no-such-chip" in rig.device("pi", "self-test", "rig.toml", code=1).stderr

        path = redoubt.user_home / "rig.toml"
        path.write_text(path.read_text().replace("pin = 24", "pin = 17"))
        for words in (["check"], ["serve", "--address=127.0.0.1:1", "--rig"]):
            said = rig.device("pi", *words, path, code=1).stderr
            assert "pin 17 is used by both pins.fan and the sensor pir" in said


@pytest.mark.parametrize(
    "fault, said",
    [("none", ""), ("jammed", "not pulse"), ("stuck", "line low"), ("unwatched", "no heartbeat")],
)
def test_the_self_test_finds_each_fault_of_the_wiring(unstarted, fault, said):
    work, watchdog = unstarted.work, "" if fault == "unwatched" else "watchdog = '500ms'"
    terms = "scope = 'lab'\nspin_up = '300ms'\nstale_after = '5s'\n[[sensor]]\nname = 'pir'"
    (work / "rig.toml").write_text(f"{terms}\n[simulated]\npanel = '.'\n{watchdog}")
    (work / fault).touch()
    test = unstarted.start("pi", "self-test", "rig.toml")
    for line in test.stderr:
        (work / "near").touch() if "Set off" in line else (work / "near").unlink(missing_ok=True)
    assert test.wait() == bool(said) and said in line


def test_the_self_test_refuses_a_simulated_rig_that_nobody_can_set_off(unstarted):
    (unstarted.work / "rig.toml").write_text("scope = 'lab'\n[[sensor]]\nname = 'pir'\n[simulated]")
    assert "`panel` folder" in unstarted("pi", "self-test", "rig.toml", code=1).stderr
