"""What undo needs is on the disk, and not only in the kernel's memory."""

import shutil
import subprocess
import time
from pathlib import Path

import pytest
from harness import PATIENCE, require_root, wait_for
from workspaces import Project, differences, tree

SEED = "put data/file precious; head -c 300000 /dev/urandom >data/last; put notes one"
DAMAGE = "echo two >>notes; rm data/file; rm data/last"
# After this the kernel writes a file out unasked.
WRITEBACK_SECONDS = 30


class Disk:
    """An ext4 of its own for the runner's stores. Its image has what a power cut would leave."""

    def __init__(self, user, folder):
        require_root()
        if not Path("/dev/loop-control").exists():
            pytest.skip("this test needs loop devices")
        self.user, self.folder, self.image = user, folder, folder / "disk"
        self.stores = user.home / "state/runner/workspaces"
        self.stores.mkdir(exist_ok=True)
        subprocess.run(["/sbin/mkfs.ext4", "-q", self.image, "16M"], check=True)
        mount = f'mount -o loop {self.image} {self.stores}; rmdir {self.stores}/lost*; exec "$@"'
        user.replace("runner", "unshare", "--mount", "sh", "-ec", mount, "sh")

    def remains(self):
        image, files = shutil.copy(self.image, self.folder / "cut"), self.folder / "remains"
        shutil.rmtree(files, ignore_errors=True)
        files.mkdir()
        subprocess.run(["/sbin/e2fsck", "-y", image], capture_output=True)
        subprocess.run(["/sbin/debugfs", "-R", f"rdump / {files}", image], capture_output=True)
        return files

    def start_again_with(self, remains):
        self.user.kill("runner")
        shutil.copytree(remains, self.stores, dirs_exist_ok=True)
        self.user("up")


def test_undo_works_after_a_power_cut_just_after_the_run(own, folder):
    disk, project = Disk(own, folder), Project(own).seed(SEED)
    before, run = tree(project.work), project.run(DAMAGE).run
    disk.start_again_with(disk.remains())
    project.undo(run)
    assert differences(before, tree(project.work)) == []


def test_undo_works_after_a_power_cut_during_the_run(own, folder):
    disk, project = Disk(own, folder), Project(own).seed(SEED)
    before, shell, started = tree(project.work), project.shell(), time.monotonic()
    shell(DAMAGE)

    def once_it_is_written():
        remains = disk.remains()
        return (
            any(b"data/last" in it.read_bytes() for it in remains.glob("*/*/journal")) and remains
        )

    wait_for(once_it_is_written, "the journal to reach the disk")
    assert time.monotonic() - started < WRITEBACK_SECONDS
    disk.start_again_with(wait_for(once_it_is_written))
    shell.child.wait(PATIENCE)
    project.undo(shell.run)
    assert differences(before, tree(project.work)) == []


def test_a_copy_that_did_not_reach_the_disk_is_named_and_the_rest_is_undone(own):
    project = Project(own).seed(SEED)
    before, shell = tree(project.work), project.shell()
    shell(DAMAGE)
    own.kill("runner")
    shell.child.wait(PATIENCE)
    (kept,) = own.home.glob("state/runner/workspaces/*/*/kept")
    kept.write_bytes(kept.read_bytes()[:4096])
    own("up")
    assert project.undo(shell.run, code=3)["not_kept"] == ["data/last"]
    assert differences(before, tree(project.work)) == ["data/last"]


def test_a_power_cut_leaves_nothing_of_a_run_that_had_changed_nothing(own):
    store = own.home / "state/runner/workspaces" / Project(own).shell().run
    own.kill("runner")
    (store / "run.json").write_text("")
    own("up")
    wait_for(lambda: not store.exists(), "its store to go")
