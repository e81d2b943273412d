"""An auditor's commands on a large ledger, beside a small one.

The records are made here, in the ledger's own format and under its own key, and loaded with COPY.
"""

import base64
import datetime
import hashlib
import json
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from figures import compare, report, timed
from stage import REDOUBT, Stage, psql

SIZES = (200_000, 2_000_000)
ROUNDS = 21
RECORDS_A_RUN = 20
# A scope has this many records at either size, so that each question has an answer of one size.
RECORDS_A_SCOPE = 2000
START = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)
TARGET = "≤ 2"


class Ledger:
    def __init__(self, home: Path, size: int) -> None:
        self.command, self.home, self.size = ["env", f"REDOUBT_HOME={home}", REDOUBT], home, size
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
        statements = [
            "COPY ledger.records FROM STDIN",
            f"UPDATE ledger.head SET size = {self.size}",
            "VACUUM ANALYZE",
        ]
        with subprocess.Popen(
            [*psql(self.home), *(f"--command={it}" for it in statements)],
            stdin=subprocess.PIPE,
            text=True,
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
        peak = self.home / "peak"
        timed(["/usr/bin/time", "-f", "%M", "-o", str(peak), *self.command, "audit", "verify"])
        return int(peak.read_text())


QUESTIONS = [
    ("a page of refusals", ["log", "--decision=deny", "--latest=100"], 100),
    (
        "a page of one early scope's tool calls",
        ["log", "--scope=bench/7", "--kind=tool", "--latest=100"],
        100,
    ),
    ("a page of one early day", ["log", "--until=2026-01-02T00:00Z", "--latest=100"], 100),
    ("one run's records with their proofs", ["export", "--run=run-5000"], RECORDS_A_RUN + 2),
]


def queries(stage: Stage) -> None:
    small, large = (Ledger(stage.home.with_name(str(size)), size) for size in SIZES)
    try:
        small.fill()
        large.fill()
        sizes = f"of {large.size:,} records, beside {small.size:,}"
        for name, words, lines in QUESTIONS:
            ours, peer = (partial(it.time, words, lines) for it in (large, small))
            compare(f"ms for {name}, {sizes}", ours, peer, ROUNDS, TARGET)
        report(
            f"MiB to verify all {sizes}", [(large.verify() / 1024, small.verify() / 1024)], TARGET
        )
    finally:
        for ledger in (small, large):
            timed([*ledger.command, "down"])
