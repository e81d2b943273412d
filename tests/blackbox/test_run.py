"""`redoubt run` as a stand-in for its command: streams, signals, limits and endings."""

import contextlib
import fcntl
import os
import pty
import select
import shlex
import signal
import struct
import subprocess
import termios
import time

import pytest
from harness import NODE, PATIENCE, marker, processes, python, require_root, wait_for

TOUCH_512_MIB = python("memory = bytearray(b'x') * (512 << 20); print('survived')")
FORK_30 = python("""
    import os, signal
    started = 1
    try:
        while started < 30:
            os.fork() or signal.pause()
            started += 1
    finally:
        print(started)
        os._exit(0)
""")


def test_streams_and_the_exit_status_pass_through(redoubt):
    ran = redoubt.run(
        "cat; echo out >/dev/stdout; echo err >/dev/stderr; exit 7", input="in\n", code=7
    )
    assert ran.stdout == "in\nout\n" and ran.stderr.endswith("err\n")
    data = os.urandom(8 << 20)
    assert redoubt.run(["cat"], input=data, text=False).stdout == data
    redoubt.run("kill -TERM $$", code=143)
    assert "No such file" in redoubt.run(["no-such-program"], code=127).stderr
    assert redoubt.run(["no-such-program"], "--detach", code=127).stdout == ""


def test_a_run_inside_a_run_is_refused_with_the_cause(redoubt):
    inner = [redoubt.binary, "run", "--", "true"]
    assert "already a sandbox" in redoubt.run(inner, "--read", redoubt.binary, code=125).stderr


def test_joined_streams_keep_their_order_and_lost_output_is_a_failure(redoubt):
    script = "for n in 1 2 3; do echo out$n; echo err$n >&2; done"
    joined = redoubt.run(script, stderr=subprocess.STDOUT).stdout.split()
    assert joined[-6:] == ["out1", "err1", "out2", "err2", "out3", "err3"]
    with open("/dev/full", "w") as full:
        assert "output was lost" in redoubt.run(["echo", "result"], stdout=full, code=1).stderr


def test_a_reader_that_has_stalled_does_not_keep_the_command_alive(redoubt):
    child = redoubt.attach("trap '' TERM; yes")
    child.terminate()
    assert child.wait(PATIENCE) == 128 + signal.SIGTERM
    wait_for(lambda: not redoubt.rows("ps"))


def test_in_the_background_of_a_terminal_it_is_not_stopped(redoubt):
    master, slave = pty.openpty()
    os.write(master, b"typed\n")
    # `timeout` puts its command in a process group that the terminal does not belong to.
    command = shlex.join([str(redoubt.binary), *redoubt.run_words("sleep .3; exit 6")])
    script = [
        "setsid",
        "--ctty",
        "--wait",
        "sh",
        "-c",
        f"timeout -k 1 {PATIENCE} {command}; exit $?",
    ]
    ran = subprocess.run(script, stdin=slave, stdout=slave, cwd=redoubt.work, env=redoubt.env)
    assert ran.returncode == 6


def test_a_closed_output_reaches_the_workload(redoubt):
    child = redoubt.attach(["yes"])
    child.stdout.close()
    assert child.wait(PATIENCE) == 128 + signal.SIGPIPE


def test_a_signal_is_not_stuck_behind_unread_input(redoubt):
    with open("/dev/zero") as endless:
        child = redoubt.attach("trap 'exit 9' TERM; echo ready; sleep 600 & wait", stdin=endless)
    child.terminate()
    assert child.wait(PATIENCE) == 9


def test_s3_a_terminal_of_its_own_gets_resizes_and_ctrl_c(redoubt):
    master, slave = pty.openpty()
    seen, sleeper = "", marker()

    def resize(columns, rows):
        fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def expect(text):
        nonlocal seen
        while text not in seen:
            assert select.select([master], [], [], PATIENCE)[0], seen
            seen += os.read(master, 4096).decode()

    resize(80, 24)
    before = termios.tcgetattr(slave)
    workload = python(f"""
        import os, signal, subprocess
        subprocess.Popen(["setsid", "sleep", "{sleeper}"])
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH, signal.SIGINT])
        print("own" if os.fstat(0).st_dev != {os.fstat(slave).st_dev} else "shared", "terminal")
        while True:
            print("size %dx%d." % tuple(os.get_terminal_size()))
            if signal.sigwait([signal.SIGWINCH, signal.SIGINT]) == signal.SIGINT:
                print("interrupted")
                raise SystemExit(42)
    """)
    terminal = {"stdin": slave, "stdout": slave, "stderr": slave, "start_new_session": True}
    control = {"preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
    child = redoubt.start(*redoubt.run_words(workload), **terminal, **control)
    expect("own terminal")
    expect("size 80x24.")
    assert termios.tcgetattr(slave) != before
    resize(132, 40)
    expect("size 132x40.")
    os.write(master, b"\x03")
    expect("interrupted")
    assert child.wait(PATIENCE) == 42
    assert termios.tcgetattr(slave) == before and not processes(sleeper)


def test_s4_a_run_outlives_the_threads_that_prepared_it(own):
    def threads():
        return set(os.listdir(f"/proc/{own.pid('runner')}/task"))

    sleeper = marker()
    run = own.detach(["sleep", sleeper])
    at_launch = threads()
    wait_for(lambda: at_launch - threads(), "a blocking thread to retire")
    assert own.state_of(run) == "running" and processes(sleeper)


def test_s5_no_orphan_survives_a_limit_or_a_kill_at_any_moment_of_launch(redoubt):
    require_root()
    sleeper = marker()
    words = redoubt.run_words(f"setsid sleep {sleeper} & wait", profile='limits.wall_time = "1s"')
    assert "limits.wall_time" in redoubt(*words, code=137).stderr
    assert not processes(sleeper) and not redoubt.run_cgroups()
    for attempt in range(100):
        child = redoubt.start(*words)
        # From the moment that the runner starts work on it, so that the kills land in that work.
        while not redoubt.run_cgroups() and child.poll() is None:
            time.sleep(0.0005)
        time.sleep(attempt * 0.0002)
        child.kill()
        child.communicate(timeout=PATIENCE)
        wait_for(lambda: not redoubt.run_cgroups() and not processes(sleeper))
    wait_for(lambda: not redoubt.rows("ps"))
    opened = {row["id"] for row in redoubt.log(kind="sandbox", decision="allow")}
    wait_for(lambda: opened == {row["of"] for row in redoubt.log(kind="outcome")}, "outcomes")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_is_left_when_the_runner_ends(own, how):
    require_root()
    sleeper = marker()
    own.detach(["sleep", sleeper], profile='risk = "low"', scope=f"{own.scope}/paused")
    own.freeze(f"{own.scope}/paused")
    child = own.attach(f"setsid sleep {sleeper} & echo ready; wait")
    wait_for(lambda: len(processes(sleeper)) == 2)
    groups = own.cgroups()
    assert own.run_cgroups()
    os.kill(own.pid("runner"), how)
    assert child.wait(PATIENCE) == 137
    wait_for(lambda: not processes(sleeper) and not any(group.exists() for group in groups))
    wait_for(lambda: own.services()["runner"]["state"] == "stopped")
    own("up")
    results = {own.outcome_of(record)["result"] for record in own.log(kind="sandbox")}
    assert results == {"unknown" if how == signal.SIGKILL else "shutdown"}


def test_a_hung_runner_ends_its_runs(own):
    sleeper = marker()
    run = own.detach(["sleep", sleeper])
    with own.hung("runner"):
        assert processes(sleeper)
        wait_for(lambda: not processes(sleeper))
    assert "no sign of life" in own("wait", run, code=137).stderr


def test_q7_the_memory_limit_counts_use_and_not_address_space(redoubt, origin):
    require_root()
    profile = f'limits.memory = "256MiB"\n{origin.grant()}'
    fetch = f"fetch('{origin.url('hello')}').then(r => r.text()).then(console.log)"
    node = [NODE / "bin/node", "-e", fetch]
    assert "hello" in redoubt.run(node, "--read", NODE, profile=profile).stdout
    assert "memory quota of 256MiB" in redoubt.run(TOUCH_512_MIB, profile=profile, code=137).stderr
    assert redoubt.outcome_of(redoubt.log(kind="sandbox")[-1])["result"] == "memory"
    assert redoubt.run(TOUCH_512_MIB).stdout == "survived\n"
    outlives_its_child = ["sh", "-c", '"$@"; sleep 600', "sh", *TOUCH_512_MIB]
    assert "memory quota" in redoubt.run(outlives_its_child, profile=profile, code=137).stderr


def test_the_process_limit_holds(redoubt):
    require_root()
    limited = redoubt.run(FORK_30, profile="limits.processes = 10")
    assert limited.stdout == "10\n" and "limits.processes" in limited.stderr
    assert redoubt.run(FORK_30).stdout == "30\n"
    redoubt.run(["true"], profile="limits.processes = 1")


def test_a_detached_run_can_be_listed_read_awaited_and_stopped(redoubt):
    run = redoubt.detach(
        "echo $REDOUBT_RUN; until [ -e go ]; do sleep .02; done; echo bye >&2; exit 5"
    )
    (row,) = redoubt.rows("ps")
    assert (row["run"], row["scope"], row["state"]) == (run, f"{redoubt.scope}/{run}", "running")
    follower = redoubt.start("logs", "--follow", run)
    assert follower.stdout.readline() == f"{run}\n"
    (redoubt.work / "go").touch()
    redoubt("wait", run, code=5)
    assert follower.communicate(timeout=PATIENCE) == ("", "bye\n")
    assert redoubt("logs", run).stdout == f"{run}\n" and not redoubt.rows("ps")

    sleeper = marker()
    run = redoubt.detach(["sleep", sleeper])
    redoubt("stop", run)
    assert not processes(sleeper) and redoubt.log(kind="stop")[0]["target"] == run
    assert "stopped by" in redoubt("wait", run, code=137).stderr


def test_an_agents_text_cannot_drive_the_operators_terminal(redoubt):
    run = redoubt.detach(["printf", "\x1b[2Jgone"])
    redoubt("wait", run)
    assert "\x1b" in redoubt("logs", run).stdout
    master, slave = pty.openpty()
    redoubt("logs", run, stdout=slave)
    assert os.read(master, 100) == rb"\u{1b}[2Jgone"
    assert r"\u{1b}[2Jgone" in redoubt("ps", "--all").stdout


def test_many_first_runs_at_once_bring_up_one_deployment_in_a_deep_home(unstarted):
    deep = unstarted.home / ("a very long folder, " * 6)
    deep.mkdir()
    (deep / "config.toml").write_text((unstarted.home / "config.toml").read_text())
    unstarted.env["REDOUBT_HOME"] = str(deep)
    children = [unstarted.start(*unstarted.run_words(["echo", n])) for n in range(5)]
    for number, child in enumerate(children):
        stdout, stderr = child.communicate(timeout=2 * PATIENCE)
        assert stdout == f"{number}\n", stderr
    services = unstarted.services()
    assert {row["state"] for row in services.values()} == {"running"} and len(services) == 9
    unstarted("down")
    for row in services.values():
        with contextlib.suppress(FileNotFoundError):
            assert not os.readlink(f"/proc/{row['pid']}/exe")


@pytest.mark.parametrize(
    ("flags", "profile", "message"),
    [
        ([], '[limits]\nmemroy = "1GB"', ".toml:2: limits.memroy: unknown key `memroy`; did you"),
        ([], '[limits]\nvram = "5GB"', "Add gpus = [0]"),
        (["--image", "no image"], None, "not an image's name"),
        (["--secret", "KEY@a.test"], None, "export it first"),
        (["--allow", "https://a.test/v1"], None, "write a.test"),
        (["--read", "missing"], None, "check the path"),
        (["--read", "/"], None, "cannot be granted"),
        (["--env", "UNSET"], None, "export it first"),
        (["--home", "../other"], None, "not a path"),
        (["--no-such-flag"], None, "unexpected argument"),
    ],
)
def test_bad_input_is_refused_with_its_fix_and_nothing_runs(redoubt, flags, profile, message):
    assert message in redoubt.run(["touch", "ran"], *flags, profile=profile, code=125).stderr
    assert not (redoubt.work / "ran").exists()
