"""A disk of its own for each part of a cluster, which can be full for a while. They are mounted in
a namespace that outlasts each start of a part, and goes with the test."""

import os
import subprocess
from pathlib import Path

from harness import wait_for

ROOMY = 8 << 30


class Disks:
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
        cluster.wrappers = dict.fromkeys(folders, self.enter)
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
