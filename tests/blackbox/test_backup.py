"""Backups, restores, and going on from one."""

import shutil
import tarfile

from harness import wait_for


def runs(user):
    return [row["target"] for row in user.log(kind="run", decision="allow")]


def test_an_older_backup_is_noticed_and_going_on_from_it_is_a_recorded_decision(own, folder):
    backup = folder / "backup.tar"
    own.run(["true"])
    own("backup", backup)
    assert backup.stat().st_mode & 0o077 == 0
    own.run(["false"], code=1)
    later = own.freeze("later", code=4)["id"]
    signed = own.json("audit", "verify")["records"]
    assert "refusing nothing" in own("restore", "--accept", "--reason=x", code=1).stderr
    assert "redoubt down" in own("restore", backup, code=1).stderr
    own("down")
    own("restore", backup)

    assert "restore --accept" in own("up").stderr
    assert own.services()["ledger"]["state"] == "refusing" and runs(own) == ["true"]
    own.run(["true"], code=125)
    own("audit", "verify", code=1)
    operator = own.new_key("operator", ["operator"], ["/"])
    own("restore", "--accept", "--reason=x", env={"REDOUBT_KEY": operator}, code=1)
    accepted = own.json("restore", "--accept", "--reason", "the disk failed")

    (decision,) = own.log(kind="restore", scope="/")
    assert (decision["index"], decision["detail"]["reason"]) == (
        accepted["index"],
        "the disk failed",
    )
    assert decision["detail"]["signed_records"] >= signed > decision["index"]
    own.run(["true"])
    # A freeze made since the backup still stands, and is on the record again.
    own.run(["true"], scope="later", code=125)
    wait_for(lambda: [row["id"] for row in own.log(kind="emergency_freeze", scope="/")] == [later])

    # What the restore replaced is a backup too.
    (replaced,) = (own.home / "backups").glob("replaced-*.tar")
    own("down")
    own("restore", replaced)
    own("up")
    assert runs(own) == ["true", "false"]
    own("restore", "--accept", "--reason", "back again")


def test_a_lost_home_comes_back_whole_and_still_asks_for_a_decision(own, folder):
    backup = folder / "backup.tar"
    own.run(["true"])
    order, key = own.freeze("frozen", code=4)["id"], own("audit", "key").stdout
    own("backup", backup)
    own("down")
    shutil.rmtree(own.home)
    own("restore", backup)
    own("up")
    own("down")
    own("up")
    assert own.services()["ledger"]["state"] == "refusing"
    assert own.json("restore", "--accept", "--reason", "a new host")["signed_records"] is None
    assert (runs(own), own("audit", "key").stdout) == (["true"], key)
    assert order in own.run(["true"], scope="frozen", code=125).stderr
    own.run(["true"])


def test_a_damaged_or_foreign_backup_changes_nothing(own, shared_home, folder):
    good, bad = folder / "good.tar", folder / "bad.tar"
    own.run(["true"])
    own("backup", good)
    own("down")
    whole = good.read_bytes()
    for content in (whole[: len(whole) // 2], whole.replace(b"sandbox", b"sandbag"), b"", b"text"):
        bad.write_bytes(content)
        assert "nothing is restored" in own("restore", bad, code=1).stderr
    with tarfile.open(bad, "w") as archive:
        archive.add(good, "files/../../../escaped")
    own("restore", bad, code=1)
    own("backup", bad, env={"REDOUBT_HOME": str(shared_home)})
    assert "is of the deployment" in own("restore", bad, code=1).stderr
    own.run(["true"])
    assert runs(own) == ["true"] * 2 and not list(folder.rglob("escaped"))
