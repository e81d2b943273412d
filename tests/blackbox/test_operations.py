"""Drills, status, settings, shutdown and poolers."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from harness import PATIENCE, free_port, is_alive, wait_for
from test_freeze import STEPS


def test_a_drill_freezes_only_its_own_canaries_and_status_remembers_it(own):
    bystander = own.detach(["sleep", "600"])
    stop = own.json("status")["stop"]
    assert (stop["armed"], stop["can_freeze"], stop["last_drill"]) == (True, ["/"], None)
    report = own.json("drill", "--runs", "2")
    assert (report["passed"], report["runs"]) == (True, 2)
    assert [(step["name"], step["confirmed"]) for step in report["steps"]] == [
        (it, True) for it in STEPS
    ]
    causes = {row["run"]: row["cause"] for row in own.rows("ps", "--all")}
    assert causes.pop(bystander) is None and list(causes.values()) == ["freeze"] * 2
    (record,) = wait_for(lambda: own.log(kind="drill", scope="drill"))
    assert record["detail"]["report"]["steps"] == report["steps"]

    with own.hung("gateway"):
        wait_for(lambda: not own.json("status")["stop"]["armed"])
        assert "NOT FULLY ARMED" in own("status").stdout
        (fault,) = own.json("drill", "--runs", "1", code=3)["faults"]
        assert fault.startswith("gateway-")
    own.freeze("acme", "--reason", "odd \x1b[2Jrefunds", code=4)
    own("down")
    own("up")
    status, said = own.json("status"), own("status").stdout
    (freeze,) = status["freezes"]
    assert status["stop"]["last_drill"]["passed"] is False and "Last drill: FAILED" in said
    assert (
        freeze["by"] in said and freeze["time"] in said and "refunds" in said and "\x1b" not in said
    )


@pytest.mark.parametrize(
    ("setting", "named", "fix"),
    [
        ('lease = "soon"', "lease", "90s"),
        ('leese = "2s"', "leese", "expected one of `lease`"),
        ("thaw_keys = 0", "thaw_keys", "1 or 2"),
        ('addresses.ledger = "ledger"', "addresses.ledger", "HOST:PORT"),
        ('addresses.freeze = ["a:1", "b:1"]', "addresses.freeze", "1, 3 or 5"),
        ('addresses.freeze = ["a:1", "a:1", "b:1"]', "addresses.freeze", "once"),
        ('addresses.freeze = ["a:1", "b:1", "c:1"]', "serve.freeze.address", "name this one"),
        ('otlp = "collector:4317"', "otlp", "http://"),
        ('log_format = "xml"', "log_format", "json"),
    ],
)
def test_a_wrong_setting_stops_the_service_with_its_name_and_the_fix(redoubt, setting, named, fix):
    said = redoubt("serve", "freeze", env={"REDOUBT_SETTINGS": setting}, code=1).stderr
    assert named in said and fix in said


def test_d5_a_service_ends_on_sigterm_with_a_silent_connection_and_a_stream_open(unstarted):
    port = free_port()
    unstarted.configure(f'addresses.ledger = "127.0.0.1:{port}"')
    unstarted.run(["true"])
    follower, pid = unstarted.start("audit", "log", "--follow"), unstarted.pid("ledger")
    assert follower.stdout.readline()
    with socket.create_connection(("127.0.0.1", port)):
        os.kill(pid, signal.SIGTERM)
        wait_for(lambda: not is_alive(pid))
    follower.communicate(timeout=PATIENCE)
    assert follower.returncode != 0


def test_a_home_whose_certificates_never_expire_opens_and_gets_ones_that_do(own):
    own.run(["true"])
    order, keys = own.freeze("before", code=4)["id"], own.home / "keys"
    own("down")
    authority = ["-CA", own.home / "trust/authority.crt", "-CAkey", keys / "authority/tls.key"]
    clock = {"LD_PRELOAD": str(next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")))}
    for pem in list(keys.glob("*/tls.pem")):
        key, certificate = pem.with_suffix(".key"), pem.with_suffix(".crt")
        subprocess.run(["openssl", "pkey", "-in", pem, "-out", key], check=True)
        name = f"subjectAltName=DNS:{pem.parent.name}.service.redoubt.internal"
        make = ["openssl", "req", "-x509", "-key", key, "-subj", "/CN=service", *authority]
        make += ["-addext", name, "-addext", "basicConstraints=CA:false", "-days", "700000"]
        subprocess.run([*make, "-out", certificate], env=clock | {"FAKETIME": "-40y"}, check=True)
        pem.unlink()
    own.run(["true"])
    assert order in own.run(["true"], scope="before", code=125).stderr
    assert [path.parent.name for path in keys.glob("*/tls.crt")] == ["freeze"]
    ends = ["openssl", "x509", "-in", keys / "egress/tls.pem", "-checkend", str(31 * 86_400)]
    assert "will expire" in subprocess.run(ends, capture_output=True, text=True).stdout
