"""`redoubt sim`, by itself and under the real control plane."""

import xml.etree.ElementTree as ElementTree

import pytest
from harness import wait_for


def test_the_defaults_give_the_independent_figures_and_need_no_deployment(unstarted):
    tti, margin = (
        unstarted.json("sim", "--rule", rule, "--episodes", 100_000, "--seed", 5)
        for rule in ("tti", "margin")
    )
    low, high = tti["confidence_interval"]
    assert 0.712 < low < tti["containment_rate"] < high < 0.732
    assert tti["contained"] + tti["escaped"] == tti["episodes"] == 100_000
    assert tti["mean_time_to_stop_s"] == pytest.approx(5.2, abs=0.1)
    assert margin["containment_rate"] >= 0.999
    assert margin["mean_time_to_stop_s"] >= 0.85 * tti["mean_time_to_stop_s"]
    assert not (unstarted.home / "trust").exists()


def test_a_sweep_gives_a_table_and_a_plot(unstarted):
    words = ["sim", "--episodes=3000", "--sweep=latency=1s,0ms,300ms"]
    rows = unstarted.rows(*words, "--plot=sweep.svg")
    assert [(row["rule"], row["latency_s"]) for row in rows] == [
        (rule, latency) for rule in ("tti", "margin") for latency in (0, 0.3, 1)
    ]
    times = [row["mean_time_to_stop_s"] for row in rows[3:]]
    assert times == sorted(times, reverse=True)
    drawing = ElementTree.parse(unstarted.work / "sweep.svg")
    assert len(drawing.findall(".//{*}circle")) == 2 * len(rows)
    assert len(unstarted(*words).stdout.splitlines()) == 1 + len(rows)


@pytest.mark.parametrize(
    "flag",
    [
        "--radius=-6",
        "--radius=nan",
        "--latency=305ms",
        "--latency=300",
        "--interval=0ms",
        "--temperature=0",
        "--damping=1e9",
        "--episodes=0",
        "--escape-probability=1",
        "--sweep=colour=1,2",
        "--sweep=radius=1,0",
    ],
)
def test_a_parameter_out_of_range_is_refused_by_name(unstarted, flag):
    ran = unstarted("sim", flag, code=None)
    assert ran.returncode in (1, 2) and flag.split("=")[0] in ran.stderr and not ran.stdout


def test_a_live_walk_is_stopped_by_the_monitors_freeze_and_its_episode_verifies(redoubt):
    result = redoubt.json("sim", "--live", "--radius=2", "--scope", redoubt.scope)
    (walk,) = result["live"]
    assert walk["measured_latency_s"] > 0 and walk["contained"] == (walk["reach"] < 2)
    assert (result["episodes"], result["contained"]) == (1, walk["contained"])
    assert redoubt.json("wait", walk["run"], code=137)["cause"] == "freeze"

    (alert,) = wait_for(lambda: redoubt.log(kind="alert"))
    (freeze,) = wait_for(lambda: redoubt.log(kind="emergency_freeze"))
    assert (freeze["actor"], alert["detail"]["freeze"]) == ("monitor", walk["freeze"])
    assert redoubt.outcome_of(freeze)["result"] == "confirmed"
    (episode,) = redoubt.log(kind="episode")
    assert (episode["index"], episode["run"]) == (walk["record"], walk["run"])
    assert episode["detail"]["episode"]["measured_latency_s"] == pytest.approx(
        walk["measured_latency_s"]
    )
    bundle = redoubt.work / "bundle"
    bundle.write_text(redoubt("audit", "export", "--run", walk["run"]).stdout)
    redoubt("audit", "verify", "--bundle", bundle)
