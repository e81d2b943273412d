"""Services that die, edits of the trust files, and certificates that are revoked."""

import os
import shutil
import signal

import pytest
from harness import is_alive, wait_for
from rpc import Service, refusal
from test_approvals import Shell


@pytest.fixture
def supervised(unstarted):
    """With the default that other tests switch off."""
    path = unstarted.home / "config.toml"
    path.write_text(path.read_text().replace("restart = false\n", ""))
    unstarted("up")
    return unstarted


@pytest.mark.parametrize("service", ["egress", "freeze", "ledger", "postgres"])
def test_c18_a_service_that_dies_is_started_again_and_a_live_run_goes_on(
    supervised, origin, service
):
    user = supervised
    shell, fetch = Shell(user, origin.grant()), f"curl -s -m 5 {origin.url('hello')}"
    assert shell(fetch) == "hello"
    pid = user.pid(service)
    os.kill(pid, signal.SIGQUIT if service == "postgres" else signal.SIGKILL)
    wait_for(lambda: not is_alive(pid))
    wait_for(lambda: user.services()[service]["state"] == "running", "a restart")
    wait_for(lambda: shell(fetch) == "hello")
    (record,) = wait_for(lambda: user.log(scope="/", kind="restart"))
    assert record["target"] == service


def test_c18_down_ends_the_supervisor_too(supervised):
    pid = supervised.pid("supervisor")
    supervised("down")
    assert not is_alive(pid)
    assert {it["state"] for it in supervised.services().values()} == {"stopped"}


def test_c17_an_edit_of_a_trust_file_is_recorded_once_even_if_it_was_made_while_down(own):
    def changes(name):
        return [
            (row["target"], way, key["roles"])
            for row in own.log(scope="/", kind="trust")
            for way in ("added", "removed")
            for key in row["detail"][way]
            if key["name"] == name
        ]

    path = own.home / "trust/people.toml"
    before = path.read_text()
    own.new_key("intruder", ["owner"], ["/"])
    assert wait_for(lambda: changes("intruder")) == [("people.toml", "added", ["owner"])]
    own("down")
    path.write_text(before)
    own("up")
    wait_for(lambda: len(changes("intruder")) > 1)
    assert changes("intruder")[1:] == [("people.toml", "removed", ["owner"])]


def test_c17_a_services_certificate_is_revoked_and_the_service_goes_on_with_a_new_one(
    supervised, origin, folder
):
    user, stolen = supervised, folder / "stolen"
    shutil.copytree(user.home / "keys/egress", stolen)

    def append():
        return Service(user.home, "ledger", stolen)("Ledger/Append")

    assert append() is not None
    operator = {"REDOUBT_KEY": user.new_key("operator", ["operator"], ["/"])}
    user("certificates", "revoke", "egress", env=operator, code=1)
    user("certificates", "revoke", "egress", "--reason", "its disk was stolen")
    for _ in range(2):
        assert "revoked" in str(refusal(append))
        fetch = ["curl", "-s", origin.url("hello")]
        wait_for(
            lambda it=fetch: user.run(it, profile=origin.grant(), code=None).stdout == "hello\n"
        )
        user("down")
        user("up")
    records = user.log(scope="/", kind="certificate")
    assert [it["target"] for it in records if it["detail"].get("change") == "revoke"] == ["egress"]


def test_status_does_not_blame_freeze_for_a_slip_in_a_trust_file(own):
    path = own.home / "trust/people.toml"
    before = path.read_text()
    path.write_text(before + "revokd = true\n")
    (fault,) = own.json("status")["stop"]["faults"]
    path.write_text(before)
    assert "people.toml" in fault and "does not answer" not in fault
