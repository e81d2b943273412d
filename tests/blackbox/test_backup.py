"""Backups, restores, and going on from one."""

import os
import shutil
import tarfile

from harness import wait_for
from test_review import apply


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
    (replaced,) = (own.home / "backups").glob("replaced-*.tar.age")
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
    secret = own("backup", "--print-key").stdout
    own("down")
    shutil.rmtree(own.home)
    own("restore", backup, env={"REDOUBT_BACKUP_KEY": secret})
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
    flipped = whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:]
    for content in (whole[: len(whole) // 2], whole[:-1], whole[:30], flipped, b"", b"text"):
        bad.write_bytes(content)
        assert "nothing is restored" in own("restore", bad, code=1).stderr
    with tarfile.open(bad, "w") as archive:
        archive.add(good, "files/../../../escaped")
    own("restore", bad, code=1)
    own("backup", bad, env={"REDOUBT_HOME": str(shared_home)})
    assert "for another key" in own("restore", bad, code=1).stderr
    recipient = (own.home / "keys/backup/backup.pub").read_text().strip()
    own("backup", bad, "--recipient", recipient, env={"REDOUBT_HOME": str(shared_home)})
    assert "is of the deployment" in own("restore", bad, code=1).stderr
    own.run(["true"])
    assert runs(own) == ["true"] * 2 and not list(folder.rglob("escaped"))


def test_c12_a_backup_shows_no_key_and_making_one_takes_only_a_public_key(own, folder):
    backup, kept = folder / "backup", folder / "kept.key"
    own.run(["echo", "a-private-word"])
    said = own("backup", backup).stdout
    assert b"PRIVATE KEY" not in backup.read_bytes() and b"echo" not in backup.read_bytes()
    assert "--print-key" in said and "cannot be restored without" in said
    # As an editor on Windows would save it.
    kept.write_text("\ufeff# ours\r\n" + own("backup", "--print-key").stdout.strip() + " \r\n")
    (own.home / "keys/backup/backup.key").unlink()
    own("backup", backup)
    own("down")
    assert "--key FILE" in own("restore", backup, code=1).stderr
    assert "not one of age's" in own("restore", backup, "--key", own.profile("x"), code=1).stderr
    own("restore", backup, "--key", kept)
    own("up")
    own("restore", "--accept", "--reason", "a trial", code=None)
    assert runs(own) == ["echo"]


def test_c12_kept_homes_private_copies_and_undo_come_back(own, folder):
    backup, secret = folder / "backup", folder / "of-the-host"
    secret.write_text("not for the agent")
    (own.work / "notes").write_text("first\n")
    make = f"""cd; echo kept >login; mkdir -p a/{"b" * 200}; printf x >a/$(printf '\\377')
        ln -s {secret} link; mkfifo pipe; chmod 555 a; cp /bin/true tool"""
    own.run(make, "--home", "mine")
    copied = own.run("echo $REDOUBT_RUN; echo draft >draft", "--review").stdout.strip()
    changed = own.run("echo $REDOUBT_RUN; echo second >notes").stdout.strip()
    show = "cd; cat login; ./tool; readlink link; stat -c %a a; ls a | wc -l; echo more >>login"
    assert own.json("backup", backup)["left_out"] == []
    before, key = own.run(show, "--home", "mine").stdout, own("backup", "--print-key").stdout
    settings = (own.home / "config.toml").read_text()
    own("down")
    shutil.rmtree(own.home)

    own("restore", backup, env={"REDOUBT_BACKUP_KEY": key})
    assert (own.home / "config.toml").read_text() == settings
    own("up")
    own("restore", "--accept", "--reason", "a new host")
    assert own.run(show, "--home", "mine").stdout == before == f"kept\n{secret}\n555\n2\n"
    apply(own, copied)
    own("undo", changed)
    assert [(own.work / it).read_text() for it in ("draft", "notes")] == ["draft\n", "first\n"]

    # What is there is newer than the backup.
    own("down")
    own("restore", backup, env={"REDOUBT_BACKUP_KEY": key})
    own("up")
    own("restore", "--accept", "--reason", "again")
    assert own.run("cat ~/login", "--home", "mine").stdout == "kept\nmore\n"


def test_a_backup_goes_through_a_link_and_replaces_nothing_but_a_file(redoubt, folder):
    (folder / "real").write_text("old")
    (folder / "link").symlink_to("real")
    os.mkfifo(folder / "pipe")
    for words in (["backup"], ["audit", "export", "-o"]):
        before = (folder / "real").read_bytes()
        redoubt(*words, folder / "link")
        assert (folder / "link").is_symlink() and (folder / "real").read_bytes() != before
        assert "is not a file" in redoubt(*words, folder / "pipe", code=1).stderr
        assert (folder / "pipe").is_fifo()


def test_a_restore_does_not_bring_back_a_secret_that_was_removed_or_replaced(own, folder):
    for name in ("kept", "removed", "replaced"):
        own.set_secret(name, "the-first-value")
    own("backup", folder / "backup")
    own("secret", "remove", "removed", "--scope", own.scope)
    own.set_secret("replaced", "the-second-value")
    key = own("backup", "--print-key").stdout.strip()
    own("down")
    for words in (["restore", "--key", key], ["backup", "--recipient", key]):
        assert key not in own(*words, folder / "backup", code=1).stderr
    own("restore", folder / "backup")
    own("up")
    said = own("restore", "--accept", "--reason", "a trial").stdout
    assert "secret removed" in said and "secret replaced" in said
    assert [it["name"] for it in own.rows("secret", "list")] == ["kept"]


def test_the_ledger_verifies_after_an_accept_that_release_did_not_hear(own, folder):
    own("backup", folder / "backup")
    own.run(["true"])
    own("audit", "verify")
    own("down")
    own("restore", folder / "backup")
    own("up")
    own.kill("release")
    own("restore", "--accept", "--reason", "a trial", code=1)
    own("audit", "verify")
