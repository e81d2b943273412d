"""Started by a machine's first process, or in a PID namespace, a command sees 0 for the ids of its
process group and its session, and the services' process numbers mean nothing to it."""

import shlex
import subprocess

import pytest
from harness import PATIENCE, marker, process_state, processes, require_root, wait_for
from terminal import Terminal

UNSHARE = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.fixture(autouse=True)
def as_root():
    require_root()


def in_namespace(user, script, unshare=UNSHARE):
    options = {"cwd": user.work, "env": user.env, "stdin": subprocess.DEVNULL, "timeout": PATIENCE}
    return subprocess.run([*unshare, "sh", "-c", script], capture_output=True, text=True, **options)


def command(user, script):
    return shlex.join([str(user.binary), *user.run_words(script)])


def test_a_run_starts_where_its_process_group_has_no_id(redoubt):
    ids = "cut -d' ' -f5,6 /proc/self/stat"
    ran = in_namespace(redoubt, f"{ids}; echo typed | {command(redoubt, 'cat; exit 6')}")
    assert (ran.returncode, ran.stdout) == (6, "0 0\ntyped\n"), ran.stderr


def test_it_has_the_terminal_in_the_foreground_and_leaves_it_alone_in_the_background(redoubt):
    run = command(redoubt, "if test -t 0; then exit 5; else exit 6; fi")
    # `timeout` puts its command in a process group that the terminal does not belong to.
    (redoubt.work / "script").write_text(
        f"{run}; echo front $?\ntimeout -k 1 {PATIENCE} {run}; echo back $?\n"
    )
    with Terminal(redoubt.work, redoubt.env) as terminal:
        terminal.enter([*UNSHARE, "sh", "script"])
        terminal.wait_for("back")
        assert "front 5" in terminal.screen() and "back 6" in terminal.screen()


def test_ctrl_z_stops_the_workload_of_a_job_that_a_shell_outside_has_started(redoubt):
    sleeper = marker()
    run = command(redoubt, f"echo started; exec sleep {sleeper}")
    (redoubt.work / "script").write_text(f"{run} | cat\n")
    with Terminal(redoubt.work, redoubt.env) as terminal:
        terminal.enter([*UNSHARE, "sh", "script"])
        terminal.wait_for("started")
        (pid,) = wait_for(lambda: processes(sleeper))
        terminal.press("C-z")
        wait_for(lambda: process_state(pid) == "T")


@pytest.mark.parametrize("unshare", [UNSHARE, UNSHARE[:-1]], ids=["its own /proc", "the host's"])
def test_down_ends_no_process_that_merely_has_a_services_number(own, unshare):
    number = own.pid("runner")
    script = f"""
        echo {number - 1} >/proc/sys/kernel/ns_last_pid
        sleep {marker()} & echo $!
        {own.binary} down; echo status $?
        kill -USR1 $!; wait $!; kill -l $?
    """
    ran = in_namespace(own, script, unshare)
    assert ran.stdout.split("\n") == [str(number), "status 1", "USR1", ""], ran.stderr
    assert "another PID namespace" in ran.stderr and own.pid("runner") == number
