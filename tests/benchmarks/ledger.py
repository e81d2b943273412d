"""Times an auditor's commands on a small ledger and a large one, and exits 1 if they fall behind.

The records are made here, in the ledger's own format and under its own key, and loaded with COPY.
"""

import base64
import datetime
import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from speed import spread, timed

SIZES = (200_000, 2_000_000)
ROUNDS = 21
RECORDS_A_RUN = 20
# A scope has this many records at either size, so that each question has an answer of one size.
RECORDS_A_SCOPE = 2000
START = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)
TARGET = 2


class Ledger:
    def __init__(self, redoubt: str, home: Path, size: int) -> None:
        self.command, self.home, self.size = ["env", f"REDOUBT_HOME={home}", redoubt], home, size
        self.edge: list[bytes] = []

    def append(self, index: int, leaf: bytes) -> bytes:
        """Gives the hashes that its row stores."""
        nodes = [hashlib.sha256(b"\0" + leaf).digest()]
        while index & 1:
            nodes.append(hashlib.sha256(b"\1" + self.edge.pop() + nodes[-1]).digest())
            index >>= 1
        self.edge.append(nodes[-1])
        return b"".join(nodes)

    def checkpoint(self) -> str:
        root = self.edge[-1]
        for left in reversed(self.edge[:-1]):
            root = hashlib.sha256(b"\1" + left + root).digest()
        origin, key_id, _ = timed([*self.command, "audit", "key"])[1].split("+", 2)
        text = self.home / "text"
        text.write_text(f"{origin}\n{self.size}\n{base64.b64encode(root).decode()}\n")
        key = self.home / "keys/ledger/signing.key"
        signed = subprocess.check_output(
            ["openssl", "pkeyutl", "-sign", "-rawin", "-inkey", key, "-in", text]
        )
        signature = base64.b64encode(bytes.fromhex(key_id) + signed).decode()
        return f"{text.read_text()}\n— {origin} {signature}\n"

    def rows(self) -> Iterator[str]:
        for index in range(self.size):
            run, time = f"run-{index // RECORDS_A_RUN}", START + datetime.timedelta(seconds=index)
            columns = {
                "kind": "tool" if index % 10 == 0 else "egress",
                "scope": f"bench/{index // RECORDS_A_SCOPE}/{run}",
                "run": run,
                "actor": "bench",
                "target": "origin.test:443",
                "decision": "deny" if index % 50 == 0 else "allow",
            }
            stamp = {"time": time.isoformat(), "recorded": time.isoformat(), "id": str(index)}
            leaf = json.dumps(
                {"v": 1, "index": index, "sender": "egress"} | stamp | columns
            ).encode()
            nodes = self.append(index, leaf)
            note = self.checkpoint().replace("\n", r"\n") if index == self.size - 1 else r"\N"
            first = [
                index,
                rf"\\x{leaf.hex()}",
                rf"\\x{nodes.hex()}",
                note,
                "egress",
                index,
                int(time.timestamp()) * 10**6,
            ]
            yield "\t".join(map(str, [*first, *columns.values(), "f"])) + "\n"

    def fill(self) -> None:
        timed([*self.command, "up"])
        psql = [
            "psql",
            "-qX",
            "-h",
            str(self.home / "postgres"),
            "-U",
            "postgres",
            "-v",
            "ON_ERROR_STOP=1",
        ]
        statements = [
            "COPY ledger.records FROM STDIN",
            f"UPDATE ledger.head SET size = {self.size}",
            "VACUUM ANALYZE",
        ]
        with subprocess.Popen(
            [*psql, *(f"--command={it}" for it in statements)], stdin=subprocess.PIPE, text=True
        ) as loading:
            assert loading.stdin
            loading.stdin.writelines(self.rows())
        if loading.returncode:
            sys.exit("the records were not loaded")

    def time(self, words: list[str], lines: int) -> float:
        elapsed, output = timed([*self.command, "--json", "audit", *words])
        if len(output.splitlines()) != lines:
            sys.exit(f"{words} printed {len(output.splitlines())} lines, not {lines}")
        return elapsed

    def verify(self) -> int:
        """Gives the most memory that it had, in KiB."""
        child = subprocess.Popen([*self.command, "audit", "verify"], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit("the ledger does not verify")
        return usage.ru_maxrss


QUESTIONS = [
    ("A page of refusals", ["log", "--decision=deny", "--latest=100"], 100),
    (
        "A page of one early scope's tool calls",
        ["log", "--scope=bench/7", "--kind=tool", "--latest=100"],
        100,
    ),
    ("A page of one early day", ["log", "--until=2026-01-02T00:00Z", "--latest=100"], 100),
    ("One run's records with their proofs", ["export", "--run=run-5000"], RECORDS_A_RUN + 2),
]


def main(redoubt: str) -> int:
    with tempfile.TemporaryDirectory(prefix="redoubt-bench-") as folder:
        both, ratios = [Ledger(redoubt, Path(folder, str(size)), size) for size in SIZES], []
        try:
            for ledger in both:
                ledger.fill()
            for name, words, lines in QUESTIONS:
                pairs = [[it.time(words, lines) for it in both] for _ in range(ROUNDS)]
                small, large = ([pair[side] for pair in pairs] for side in (0, 1))
                ratios.append(statistics.median(large) / statistics.median(small))
                print(f"{name}\n  {SIZES[0]:>9,} {spread(small)}\n  {SIZES[1]:>9,} {spread(large)}")
                print(f"  ratio     {ratios[-1]:.2f}, target {TARGET}")
            least, most = (it.verify() for it in both)
            ratios.append(most / least)
            print(f"Verification's memory: {least >> 10} MiB, and {most >> 10} MiB")
        finally:
            for ledger in both:
                timed([*ledger.command, "down"])
    return 0 if max(ratios) <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
