"""A disk of its own for each part of a cluster, which can be full or stuck for a while."""

import os
import subprocess
from pathlib import Path

from harness import PROGRAMS, wait_for

ROOMY = 8 << 30


class SlowDisks:
    """They are those of the parts that start from now on."""

    def __init__(self, cluster):
        self.cluster, library = cluster, cluster.folder / "slow_disk.so"
        build = ["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", library]
        subprocess.run([*build, PROGRAMS / "slow_disk.c"], check=True)
        folders = {part: cluster.homes / part for part in cluster.parts}
        for part, folder in (folders | {"postgres": cluster.data}).items():
            variables = [f"SLOW_DISK={folder}", f"SLOW_DISK_FLAG={self.flag(part)}"]
            cluster.wrappers[part] = ["env", f"LD_PRELOAD={library}", *variables]

    def flag(self, part):
        return self.cluster.folder / f"{part}.stuck"

    def stall(self, *parts):
        for part in parts:
            self.flag(part).touch()

    def has_held_a_write(self, part):
        return self.flag(part).stat().st_size > 0

    def clear(self):
        for flag in self.cluster.folder.glob("*.stuck"):
            flag.unlink()


class Disks:
    """Mounted in a namespace that outlasts each start of a part, and goes with the test."""

    def __init__(self, cluster):
        self.cluster, self.full = cluster, set()
        cluster.kill(*cluster.live)
        folders = {part: [cluster.homes / part / "state"] for part in cluster.parts}
        folders["postgres"] = [cluster.data / "base", cluster.data / "pg_wal"]
        script = []
        for part, own in folders.items():
            disk = self.path(part)
            script += [f"mkdir {disk}", f"mount -t tmpfs -o size={ROOMY} disk {disk}"]
            # A size of nothing would mean no limit.
            script += [f"echo >{disk}/ballast"]
            for folder in own:
                script += [f"cp -a {folder} {disk}", f"mount --bind {disk / folder.name} {folder}"]
        command = ["unshare", "--mount", "sh", "-ec", "; ".join([*script, "echo", "exec cat"])]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        cluster.user.children.append(holder)
        assert holder.stdout.readline()
        self.root = Path(f"/proc/{holder.pid}/root")
        self.enter = ["nsenter", f"--target={holder.pid}", "--mount"]
        cluster.wrappers = {it: [*self.enter, *cluster.wrappers.get(it, [])] for it in folders}
        cluster.heal()

    def path(self, part):
        return self.cluster.folder / f"{part}.disk"

    def resize(self, part, size):
        command = [*self.enter, "mount", "-o", f"remount,size={size}", self.path(part)]
        return subprocess.run(command, capture_output=True).returncode == 0

    def fill(self, part):
        def used():
            disk = os.statvfs(f"{self.root}{self.path(part)}")
            return (disk.f_blocks - disk.f_bfree) * disk.f_frsize

        # It is refused if the part has written more meanwhile.
        wait_for(lambda: self.resize(part, used()))
        self.full.add(part)

    def clear(self):
        while self.full:
            assert self.resize(self.full.pop(), ROOMY)
