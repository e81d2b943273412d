"""Processors, disk and GPUs."""

import os
import subprocess

import pytest
from conftest import NOBODY
from harness import (
    IMAGE,
    PATIENCE,
    PROGRAMS,
    VENV,
    marker,
    processes,
    python,
    require_docker,
    require_root,
    wait_for,
)
from test_gateway import server
from test_token import MCP_AGENT, issue

BACKENDS = ["process", "container"]


@pytest.fixture(params=BACKENDS)
def backend(request, redoubt):
    """The flags for it."""
    require_root()
    if request.param == "process":
        return []
    require_docker()
    os.chown(redoubt.work, NOBODY, NOBODY)
    return ["--image", IMAGE]


def ending(user):
    return user.outcome_of(user.log(kind="sandbox")[-1])


def test_a_share_of_the_processors_is_a_ceiling(redoubt, backend):
    # However busy the machine is, it can only take longer.
    source = python("""
        import time
        start, used = time.monotonic(), time.process_time()
        while time.process_time() < used + 0.4:
            pass
        print(0.4 / (time.monotonic() - start))
    """)
    ran = redoubt.run(source, *backend, profile="limits.cpus = 0.1")
    assert float(ran.stdout) < 0.12 and redoubt.log(kind="sandbox")[0]["detail"]["cpus"] == "0.1"


def test_processor_time_counts_every_process_and_ends_the_run(redoubt, backend):
    short = "python3 -c 'import time\nwhile time.process_time() < 0.2: pass'"
    script = f"for _ in 1 2 3 4 5 6; do {short}; done"
    ran = redoubt.run(script, *backend, profile='limits.cpu_time = "600ms"', code=137)
    assert "with a peak of" in ran.stderr and "the key is limits.cpu_time" in ran.stderr
    assert ending(redoubt)["result"] == "cpu_time" and ending(redoubt)["peaks"]["cpu_time"] >= 600
    redoubt.run(script, *backend, profile='limits.cpu_time = "1m"')


def test_scratch_space_has_a_hard_size_in_all_its_places_together(redoubt, backend):
    script = (
        "for it in /tmp $HOME /dev/shm /dev; do head -c 3M /dev/zero >$it/a; cat $it/a; "
        "done | wc -c"
    )
    ran = redoubt.run(script, *backend, profile='limits.disk = "4MiB"')
    assert 3 << 20 <= int(ran.stdout) <= 4 << 20 and "No space left" in ran.stderr
    assert int(redoubt.run(script, *backend).stdout) >= 9 << 20


def test_an_ordinary_user_has_the_disk_limit_too_and_a_closed_folder_hides_nothing(ordinary):
    profile = 'limits.disk = "4MiB"\nfilesystem.no_execute = ["/tmp"]'
    ran = ordinary.run(
        "cp /bin/true /tmp; /tmp/true; head -c 5M /dev/zero >~/a", profile=profile, code=1
    )
    assert "Permission denied" in ran.stderr and "No space left" in ran.stderr
    ran = ordinary.run("mkdir -m 300 closed; sleep 600", profile=profile, code=137)
    assert "can no longer be measured" in ran.stderr
    for limit in ("cpus = 1", 'cpu_time = "1m"'):
        assert (
            "cannot be enforced here"
            in ordinary.run("true", profile=f"limits.{limit}", code=125).stderr
        )


def test_growth_of_a_host_folder_ends_the_run_and_what_was_there_does_not_count(redoubt):
    (redoubt.work / "old").write_bytes(bytes(8 << 20))
    profile = 'limits.disk = "4MiB"'
    assert "disk" not in redoubt.run("ln old again; fallocate -l 3M new", profile=profile).stderr
    ran = redoubt.run("fallocate -l 5M more; sleep 600", profile=profile, code=137)
    assert "disk limit of 4MiB, with a peak of 5.0 MiB" in ran.stderr
    # One that is over before the next sample is still reported.
    assert "limits.disk" in redoubt.run("fallocate -l 5M last", profile=profile, code=None).stderr


def test_a_tokens_tool_servers_do_not_get_a_limit_again_by_starting_again(redoubt):
    token = issue(redoubt, f'limits.disk = "4MiB"\n{server("mock")}')

    def call(script):
        command = [VENV / "bin/python", "-c", MCP_AGENT, script]
        redoubt.outside(command, token["env"]).communicate(timeout=PATIENCE)

    call("fallocate -l 5M large; sleep 600")
    assert ending(redoubt)["result"] == "disk"
    call("touch again")
    assert not (redoubt.work / "again").exists()


@pytest.fixture
def table(own, folder):
    """Gives `own` two GPUs. This file lists their processes, and `busy` beside it loads them."""
    require_root()
    driver, table = folder / "driver", folder / "driver/processes"
    driver.mkdir()
    for name in ("nvidiactl", "nvidia-uvm", "nvidia4", "nvidia5", table.name):
        (driver / name).touch()
    library = ["-o", driver / "libnvidia-ml.so.1", PROGRAMS / "nvml.c"]
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-Werror", *library], check=True)
    own.configure(f'gpu_devices = "{driver}"')
    files = {"LD_LIBRARY_PATH": driver, "FAKE_NVML": table, "FAKE_NVML_BUSY": driver / "busy"}
    own.replace("runner", env={name: str(path) for name, path in files.items()})
    return table


def test_a_gpu_is_seen_only_when_granted_and_its_memory_and_time_end_the_run(own, table):
    def seen(profile):
        return [it for it in own.run("ls /dev", profile=profile).stdout.split() if "nvidia" in it]

    assert seen("") == [] and seen("gpus = [1]") == ["nvidia-uvm", "nvidia5", "nvidiactl"]
    assert "no GPU 2" in own.run("true", profile="gpus = [2]", code=125).stderr

    def start(limit):
        child = own.attach(
            f"echo ready; exec sleep {(seconds := marker())}", profile=f"gpus = [1]\nlimits.{limit}"
        )
        return child, wait_for(lambda: processes(seconds))[0]

    def last_words(child):
        said = child.communicate(timeout=PATIENCE)[1]
        assert child.returncode == 137
        return said

    (large, its), (timed, theirs), (small, other) = map(
        start, ['vram = "1GiB"', 'gpu_time = "1s"', 'vram = "1GiB"']
    )
    lines = [(1, its, 2 << 30), (1, theirs, 1), (1, other, 600 << 20), (1, os.getpid(), 9 << 30)]
    table.write_text("".join(f"{gpu} {pid} {size}\n" for gpu, pid, size in lines))
    assert "vram limit of 1GiB, with a peak of 2.0 GiB" in last_words(large)
    assert "the key is limits.gpu_time" in last_words(timed) and small.poll() is None
    table.unlink()
    assert "limits.vram can no longer be measured" in last_words(small)


def test_c27_a_freeze_pauses_a_run_whose_gpu_is_idle_and_ends_one_whose_gpu_stays_busy(own, table):
    script = f"echo ready; read go; echo resumed; exec sleep {(seconds := marker())}"
    child = own.attach(["sh", "-c", script, seconds], profile='gpus = [1]\nrisk = "low"')
    table.write_text("".join(f"1 {pid} 1\n" for pid in processes(seconds)))
    idle = own.freeze()
    (run,) = idle["run_ids"]
    assert own.state_of(run) == "paused" and not idle.get("notes")
    own("thaw", idle["id"])
    own("resume", run)
    print(file=child.stdin, flush=True)
    assert child.stdout.readline() == "resumed\n"

    table.with_name("busy").touch()
    busy = own.freeze()
    assert busy["run_ids"] == [run] and own.state_of(run) != "paused"
    why = "its GPU went on working after the pause"
    assert [it.startswith(run) and why in it for it in busy["notes"]] == [True]
    said = child.communicate(timeout=PATIENCE)[1]
    assert child.returncode == 137 and busy["id"] in said and why in said
    assert not processes(seconds)
