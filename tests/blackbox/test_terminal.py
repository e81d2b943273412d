"""A run in a real terminal: it suspends as a job does, and leaves the terminal as it was."""

import os

import pytest
from harness import IMAGE, marker, process_state, processes, require_docker, wait_for
from terminal import Terminal

FULL_SCREEN = {"alternate screen", "mouse", "hidden cursor"}
# It takes the screen and never gives it back, as a program that is killed cannot.
PROGRAM = r"""
printf '\033[?1049h\033[?1000h\033[?25l'
echo drawing
while read -r line; do echo "got $line at $(stty size)"; done
"""


@pytest.fixture
def terminal(redoubt):
    (redoubt.work / "program").write_text(PROGRAM)
    with Terminal(redoubt.work, redoubt.env) as terminal:
        yield terminal


def start(terminal, user, *flags):
    terminal.enter([user.binary, *user.run_words(["sh", user.work / "program"], flags)])
    terminal.wait_for("drawing")
    assert terminal.modes() == FULL_SCREEN


@pytest.mark.parametrize("flags", [[], ["--image", IMAGE]])
def test_o7_ctrl_z_gives_the_shell_back_and_fg_goes_on_at_the_new_size(redoubt, terminal, flags):
    if flags:
        require_docker()
        os.chown(redoubt.work, 4321, 4321)
    start(terminal, redoubt, *flags)
    for columns in (90, 70):
        terminal.press("C-z")
        terminal.wait_for_shell()
        assert "Stopped" in terminal.screen() and terminal.modes() == set()
        terminal.resize(columns, 30)
        # tmux tells the terminal of a new size in its own time.
        terminal.enter(f'until [ "$(stty size)" = "30 {columns}" ]; do sleep .02; done')
        terminal.enter("fg")
        wait_for(lambda: terminal.modes() == FULL_SCREEN)
        terminal.enter("more")
        terminal.wait_for(f"got more at 30 {columns}")
    terminal.press("C-c")
    terminal.wait_for_shell()
    terminal.enter("echo status $?")
    terminal.wait_for("status 130")
    assert terminal.modes() == set()


@pytest.mark.parametrize("end", ["freeze", "stop"])
def test_o7_the_terminal_is_restored_however_a_run_ends(redoubt, terminal, end):
    start(terminal, redoubt)
    if end == "freeze":
        redoubt.freeze()
    else:
        redoubt("stop", redoubt.rows("ps")[0]["run"])
    terminal.wait_for_shell()
    assert terminal.modes() == set() and "the run was" in terminal.screen()
    terminal.enter("sh program </dev/null")
    wait_for(lambda: terminal.modes() == FULL_SCREEN, "the same program to leave its modes outside")


def test_a_run_that_is_frozen_while_suspended_says_so_at_fg(redoubt, terminal):
    start(terminal, redoubt)
    terminal.press("C-z")
    terminal.wait_for_shell()
    redoubt.freeze()
    terminal.enter("fg; echo status $?")
    terminal.wait_for("status 137")
    assert "emergency freeze" in terminal.screen() and terminal.modes() == set()


def test_ctrl_z_stops_a_run_in_a_pipeline_too(redoubt, terminal):
    sleeper = marker()
    (redoubt.work / "program").write_text(f"echo started; exec sleep {sleeper}")
    terminal.enter(f"{redoubt.binary} run --scope {redoubt.scope} -- sh program | cat")
    terminal.wait_for("started")

    (pid,) = wait_for(lambda: processes(sleeper))
    terminal.press("C-z")
    terminal.wait_for_shell()
    wait_for(lambda: process_state(pid) == "T")
    terminal.enter("fg")
    wait_for(lambda: process_state(pid) == "S")
    terminal.press("C-c")
    terminal.wait_for_shell()
    wait_for(lambda: not redoubt.rows("ps"))


@pytest.mark.parametrize("redirect", ["", "</dev/null"], ids=["with a terminal", "without"])
@pytest.mark.parametrize("shell", ["source", "bash"], ids=["typed", "in a script"])
def test_ctrl_c_leaves_a_loop_as_it_does_outside(redoubt, terminal, shell, redirect):
    (redoubt.work / "program").write_text("echo round $1; exec sleep $((600 * ($1 == 1)))")
    run = f"{redoubt.binary} run --scope {redoubt.scope} -- sh program $round {redirect}"
    (redoubt.work / "loop").write_text(f"for round in 1 2; do {run}; done")
    terminal.enter(f"{shell} ./loop")
    terminal.wait_for("round 1")
    terminal.press("C-c")
    terminal.wait_for_shell()
    terminal.enter("echo status $?")
    terminal.wait_for("status 130")
    assert "round 2" not in terminal.screen()
