"""Records into the ledger as a door sends them, beside the same rows put straight into a table."""

import itertools
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import grpc
from figures import compare, timed
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from stage import Stage, psql

SENDERS, BATCH, BATCHES = 4, 64, 400
RECORDS = BATCH * BATCHES


def record(number: int) -> dict[str, Any]:
    """A tunnel's, or the outcome of one in an earlier batch."""
    run, now = f"run-{number // 1000:012x}", datetime.now(UTC).isoformat()
    own = {"time": now, "scope": f"bench/{run}", "run": run, "target": "origin.test:443"}
    own |= {"actor": "bench", "signed_by": "bench"}
    if number // (BATCH * SENDERS) % 2:
        opening = f"bench-{number - BATCH * SENDERS}"
        detail = {"result": "completed", "duration_ms": 1.5, "bytes_sent": 517}
        rest = {"id": f"{opening}.outcome", "of": opening, "kind": "outcome"}
        return own | rest | {"detail": json.dumps(detail)}
    detail = {"host": "origin.test", "port": 443, "method": "CONNECT", "content_seen": False}
    rest = {"id": f"bench-{number}", "kind": "egress", "decision": "allow", "rule": "egress[0]"}
    return own | rest | {"opens": True, "detail": json.dumps(detail)}


def connect(home: Path) -> Any:
    own = (home / "keys/egress/tls.pem").read_bytes()
    keys = grpc.ssl_channel_credentials((home / "trust/authority.crt").read_bytes(), own, own)
    name = ("grpc.ssl_target_name_override", "ledger.service.redoubt.internal")
    return grpc.secure_channel(f"unix:{home}/run/ledger.sock", keys, [name])


def appends(stage: Stage) -> None:
    channel, numbers, sql = connect(stage.home), itertools.count(), psql(stage.home)
    types = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
    request, response = (
        message_factory.GetMessageClass(types.FindMessageTypeByName(f"redoubt.v1.Append{it}"))
        for it in ("Request", "Response")
    )
    append = channel.unary_unary("/redoubt.v1.Ledger/Append")
    timed([*sql, "-c", "CREATE TABLE plain (LIKE ledger.records INCLUDING ALL)"])

    def ours() -> float:
        batches = ([record(next(numbers)) for _ in range(BATCH)] for _ in range(BATCHES))
        ready = [request(records=it).SerializeToString() for it in batches]
        start = time.perf_counter()
        with ThreadPoolExecutor(SENDERS) as pool:
            sent = list(pool.map(lambda it: list(map(append, ready[it::SENDERS])), range(SENDERS)))
        seconds = time.perf_counter() - start
        results = [
            it for answer in itertools.chain(*sent) for it in response.FromString(answer).results
        ]
        if len({it.index for it in results if it.HasField("index")}) != RECORDS:
            sys.exit("the ledger did not store every record once")
        return RECORDS / seconds

    def peer() -> float:
        literal = "SELECT string_agg(quote_nullable(value), ',') FROM json_each_text(to_json(it))"
        latest = f"SELECT * FROM ledger.records ORDER BY index DESC LIMIT {RECORDS}"
        rows = timed([*sql, "-0c", f"SELECT ({literal}) FROM ({latest}) AS it ORDER BY index"])[1]
        values = rows.rstrip("\0").split("\0")
        inserts = [
            f"INSERT INTO plain VALUES ({'),('.join(values[at : at + BATCH])});\n"
            for at in range(0, RECORDS, BATCH)
        ]
        return send(inserts)

    def copied() -> float:
        timed([*sql, "-c", "TRUNCATE plain"])
        copy = "INSERT INTO plain SELECT * FROM ledger.records WHERE index BETWEEN {} AND {};\n"
        return send([copy.format(at, at + BATCH - 1) for at in range(0, RECORDS, BATCH)])

    def send(inserts: list[str]) -> float:
        for sender in range(SENDERS):
            Path(f"{sender}.sql").write_text("".join(inserts[sender::SENDERS]))
        start = time.perf_counter()
        senders = [subprocess.Popen([*sql, "-f", f"{it}.sql"]) for it in range(SENDERS)]
        if any([it.wait() for it in senders]):
            sys.exit("the plain inserts failed")
        return RECORDS / (time.perf_counter() - start)

    compare("Ledger records a second, beside plain inserts", ours, peer, 7, "≥ 0.6")
    compare("The same, beside inserts that Postgres copies from its own table", ours, copied, 7)
