"""Settings that are wrong, and settings that come from the environment."""

import contextlib
import urllib.request
from pathlib import Path

import pytest
from harness import PATIENCE, free_port, marker, processes
from test_revocation import Person, works

PASSWORD = "hunter2hunter2"
DATABASE = f"postgres://me:{PASSWORD}@127.0.0.1:1/redoubt"
URL = f"http://me:{PASSWORD}@127.0.0.1:1"
# The fault is on the last line of each.
SLIPS = {
    "syntax": f'upstream_proxy = "{URL}',
    "unknown_key": f'upstream_proxi = "{URL}"',
    "wrong_value": f'upstream_proxy = "{URL.replace("http", "ftp")}"',
    "out_of_range": f'upstream_proxy = "{URL}"\nlease = "1ms"',
    "text_for_a_table": f'database = "{DATABASE}"',
    "text_for_a_list": f'webhooks = "{URL}"',
    "in_a_table": f'[database]\nledger = "{DATABASE}"\nledgr = ""',
}


@contextlib.contextmanager
def rewritten(user, text):
    path = user.home / "config.toml"
    before = path.read_text()
    path.write_text(text.replace("BEFORE", before.rstrip("\n")))
    try:
        yield path
    finally:
        path.write_text(before)


@pytest.mark.parametrize("slip", SLIPS)
def test_c19_a_broken_config_fails_a_command_with_its_file_and_line_and_no_password(redoubt, slip):
    standing = redoubt.freeze(f"{redoubt.scope}/frozen", code=4)["id"]
    commands = [
        redoubt.run_words("touch ran"),
        ["ps"],
        ["status"],
        ["token", "issue", "--scope", redoubt.scope],
        ["thaw", standing],
        ["resume", "--scope", redoubt.scope],
        ["people", "list"],
        ["approvals", "list"],
        ["audit", "log"],
        ["up"],
    ]
    with rewritten(redoubt, f"BEFORE\n\n# A comment.\n{SLIPS[slip]}\n") as path:
        line = len(path.read_text().splitlines())
        ran = [redoubt(*words, code=None) for words in commands]
    assert [it.args[0] for it in ran if it.returncode == 0] == []
    for it in ran:
        assert str(path) in it.stderr and f"line {line}:" in it.stderr, it
        assert PASSWORD not in it.stdout + it.stderr, it
    assert not (redoubt.work / "ran").exists() and redoubt.log(kind="token") == []
    redoubt("thaw", standing)


def assert_all_stops_go_on(user, origin, text):
    leaver, sleepers = Person(user, is_listed=False), [marker(), marker()]
    stopped = user.detach(["sleep", sleepers[0]])
    user.detach(["sleep", sleepers[1]], scope=f"{user.scope}/frozen")
    token = user.json(
        "token", "issue", "--scope", user.scope, "--profile", user.profile(origin.grant())
    )
    assert works(user, token, origin)
    with rewritten(user, text) as path:
        user("ps", code=1)
        for words in (
            ["stop", stopped],
            ["emergency_freeze", f"{user.scope}/frozen"],
            ["token", "revoke", token["id"]],
            ["people", "revoke", leaver.name],
        ):
            ran = user(*words)
            assert f"{path} is wrong" in ran.stderr and PASSWORD not in ran.stdout + ran.stderr
        assert not any(map(processes, sleepers)) and not works(user, token, origin)
    assert "revoked" in user("ps", env=leaver.env, code=1).stderr


@pytest.mark.parametrize("slip", ["syntax", "unknown_key", "wrong_value"])
def test_c19_only_the_ways_to_stop_go_on_with_a_broken_config(redoubt, origin, slip):
    assert_all_stops_go_on(redoubt, origin, f"BEFORE\n{SLIPS[slip]}\n")


@pytest.mark.parametrize(
    "text",
    [
        *(f"{SLIPS[it]}\nBEFORE\n" for it in ("syntax", "unknown_key", "out_of_range")),
        f"BEFORE\n{SLIPS['syntax']}\n",
        f"BEFORE\n{SLIPS['unknown_key']}\n",
    ],
    ids=["syntax", "unknown_key", "lease_twice", "syntax_at_the_end", "unknown_key_at_the_end"],
)
def test_c19_a_stop_from_a_remote_home_finds_the_addresses_in_its_broken_config(
    cluster, origin, text
):
    assert_all_stops_go_on(cluster.user, origin, text)


@pytest.mark.parametrize("variable", ["REDOUBT_SETTINGS", "REDOUBT_SETTINGS_X", "REDOUBT_CONFIG"])
def test_c20_settings_from_the_environment_reach_the_services_that_up_starts(unstarted, variable):
    user, port = unstarted, free_port()
    text = f'thaw_keys = 2\nserve.egress.metrics = "127.0.0.1:{port}"\n'
    (user.work / "own.toml").write_text((user.home / "config.toml").read_text() + text)
    env = {
        "REDOUBT_SETTINGS": {variable: text},
        "REDOUBT_SETTINGS_X": {"REDOUBT_SETTINGS": "thaw_keys = 1", variable: text},
        "REDOUBT_CONFIG": {variable: "own.toml"},
    }[variable]
    user("up", env=env | {"API_KEY": PASSWORD})
    assert user.json("status")["stop"]["thaw_keys"] == 2
    metrics = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=PATIENCE)
    assert b"redoubt_leased" in metrics.read()
    assert PASSWORD not in Path(f"/proc/{user.pid('egress')}/environ").read_text()
