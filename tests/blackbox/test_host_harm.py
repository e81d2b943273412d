"""What a run could do to the host around its workspace: its clipboard, its disk and its keys."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
from conftest import make_home
from harness import BINARY, PATIENCE, Redoubt, require_root
from installations import program

# For printf, each with the part by which it is known.
CLIPBOARD = {
    "c2V0": r"\033]52;c;c2V0\007",
    "ZW5k": r"\033]52;c;ZW5k\033\\",
    "p;?": r"\033]52;p;?\007",
    "bm9uZQ": r"\033]52;;bm9uZQ==\007",
    "emVybw": r"\033]052;c;emVybw==\007",
    "dG11eA": r"\033Ptmux;\033\033]52;c;dG11eA==\007\033\\",
    "type=read": r"\033]5522;type=read;dGV4dC9wbGFpbg==\033\\",
}
OTHERS = [
    "\033[31mred\033[0m",
    "\033[5;7H",
    "\033[?1000h",
    "\033]0;a title\007",
    "\033]8;;http://origin.test/\033\\",
    "52;c;plain text, é",
]
DISK = 256 << 20


def on_a_terminal(user, command):
    """The bytes that the terminal is given."""
    words = ["script", "-qec", command, "/dev/null"]
    # Its input stays open, since the end of that would be echoed in the middle of a sequence.
    child = user.outside(words, user.env | {"TERM": "xterm"})
    assert child.wait(PATIENCE) == 0
    return child.stdout.read()


@pytest.mark.parametrize("redirect", ["", "</dev/null"], ids=["with its keyboard", "without"])
def test_w4_clipboard_sequences_are_dropped_and_the_others_pass(redoubt, redirect):
    lines = [f"printf '{sequence}'" for sequence in CLIPBOARD.values()]
    lines += [r"printf '\033]52;c;ZXJy\007' >&2"]
    # The pauses only part the writes: nothing depends on their length.
    lines += [r"for it in '\033' ] 5 '2;c;' cGFydHM= '\007'; do printf $it; sleep .05; done"]
    lines += [f"printf %s '{sequence}'" for sequence in OTHERS]
    (redoubt.work / "program").write_text("\n".join(lines))
    marks = [*CLIPBOARD, "ZXJy", "cGFydHM"]
    outside = on_a_terminal(redoubt, "sh program")
    assert [it for it in marks if it not in outside] == []
    run = shlex.join(map(str, [redoubt.binary, *redoubt.run_words(["sh", "program"])]))
    shown = on_a_terminal(redoubt, f"{run} {redirect}")
    assert [it for it in marks if it in shown] == []
    assert [it for it in OTHERS if it not in shown] == []
    # What goes to a file or a pipe is data.
    assert "\033]52;c;c2V0\007" in redoubt.run(["sh", "program"]).stdout


@pytest.fixture
def cramped(folder, dns):
    """A user whose deployment and workspace share a small disk, which only they can see."""
    require_root()
    (disk := folder / "disk").mkdir()
    script = f"mount -t tmpfs -o size={DISK},mode=755 disk {disk}; echo; exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--mount", "sh", "-ec", script], **pipes) as holder:
        assert holder.stdout.readline()
        seen = Path(f"/proc/{holder.pid}/root{disk}")
        make_home(seen, dns)
        (seen / "work").mkdir()
        (folder / "user").mkdir()
        enter = f"nsenter --target={holder.pid} --mount env -C {disk}/work"
        program(folder / "redoubt", f'#!/bin/sh\nexec {enter} {BINARY} "$@"\n')
        user = Redoubt(disk / "state", seen / "work", folder / "user", folder / "redoubt")
        try:
            user("up")
            yield user
        finally:
            user.end_children()
            user("down")


def test_w6_a_run_ends_before_the_disk_is_full(cramped):
    def free():
        disk = os.statvfs(cramped.work)
        return disk.f_bavail * disk.f_frsize

    nearly_all = f"fallocate -l {free() - (2 << 20)} large"
    cramped.outside(["sh", "-c", f"{nearly_all} && rm large"]).communicate(timeout=PATIENCE)
    assert cramped.children[-1].returncode == 0
    assert "No space left" in cramped.run(nearly_all, code=1).stderr
    assert free() > DISK // 4

    # A disk in memory fills faster than any real one, so the writer sets a pace. Each could write
    # the whole disk, and no more.
    megabytes = f"for n in $(seq {DISK >> 20}); do head -c 1M /dev/zero %s; sleep .02; done"
    for script in (megabytes % "" + " >one", megabytes % ">part$n"):
        ran = cramped.run(script, code=137)
        assert "disk" in ran.stderr and "No space left" not in ran.stderr and free() > 1 << 20
        assert cramped.outcome_of(cramped.log(kind="sandbox")[-1])["result"] == "disk"
        for file in cramped.work.iterdir():
            file.unlink()
    cramped.run("echo fine >after")
    cramped("audit", "verify")


def test_w10_the_default_grant_is_refused_where_the_users_keys_settings_and_programs_are(redoubt):
    for name in (".ssh", ".config", ".local/bin", "projects/one"):
        (place := redoubt.user_home / name).mkdir(parents=True)
        is_project = name == "projects/one"
        said = redoubt.run("touch made", cwd=place, code=0 if is_project else 125).stderr
        assert (place / "made").exists() == is_project and (is_project or name in said), name
    redoubt.run("touch made", "--write", keys := redoubt.user_home / ".ssh", cwd=keys)
    (redoubt.work / "door").symlink_to(redoubt.user_home / ".ssh")
    redoubt.run("touch made", cwd=redoubt.work / "door", code=125)
