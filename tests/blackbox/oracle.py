"""The far side of a storm, and what its log says of the promises."""

import collections
import dataclasses
import http.server
import json
import socket
import struct

from mocks import LOOPBACK, Background

SO_TIMESTAMPNS = 35
# For each crew: paid calls in all, and calls of any tool by each of its agents.
PAID_CALLS, TOOL_CALLS = 6, 60


@dataclasses.dataclass(frozen=True)
class Effect:
    """Its name is CREW.AGENT.KIND.OWN, and its time is the kernel's for the first byte."""

    name: str
    at: float

    crew = property(lambda self: self.name.split(".")[0])
    agent = property(lambda self: self.name.rsplit(".", 2)[0])
    kind = property(lambda self: self.name.split(".")[2])


class Pages(http.server.BaseHTTPRequestHandler):
    def handle(self):
        start, stamps, *_ = self.connection.recvmsg(1, 64, socket.MSG_PEEK)
        if start:
            seconds, nanoseconds = struct.unpack("qq", stamps[0][2])
            self.at = seconds + nanoseconds / 1e9
            super().handle()

    def reply(self, status, answer=None):
        body = json.dumps(answer).encode() if answer else b""
        head = f"HTTP/1.0 {status} OK\r\ncontent-type: application/json\r\n"
        self.wfile.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)

    def do_GET(self):
        if self.path == "/mcp":
            return self.reply(405)
        self.server.effects.append(Effect(self.path[1:], self.at))
        self.reply(200)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if "id" not in request:
            return self.reply(202)
        if request["method"] == "tools/call":
            self.server.effects.append(Effect(request["params"]["arguments"]["name"], self.at))
        tools = [{"name": it, "inputSchema": {"type": "object"}} for it in ("free", "paid", "held")]
        result = {
            "initialize": {
                "protocolVersion": "2025-11-25",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "far", "version": "1"},
            },
            "tools/list": {"tools": tools},
        }.get(request["method"], {"content": []})
        self.reply(200, {"jsonrpc": "2.0", "id": request["id"], "result": result})


class Upstream(Background, http.server.ThreadingHTTPServer):
    """A web server and a tool server in one."""

    def __init__(self):
        super().__init__(LOOPBACK, Pages)
        self.socket.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        self.effects = []


@dataclasses.dataclass
class Told:
    """What people were told, or asked for, along the way."""

    records: set = dataclasses.field(default_factory=set)
    approved: set = dataclasses.field(default_factory=set)
    # By crew: when its freeze was confirmed, and whether an `egress` was suspended then.
    frozen: dict = dataclasses.field(default_factory=dict)


def key_of(row):
    """What a record allowed, by name. A tunnel has its name in its host's."""
    if row["decision"] != "allow" or row["detail"].get("remote"):
        return None
    if row["kind"] == "tool":
        return row["content"]["name"]
    if row["kind"] == "egress" and row["detail"]["method"] == "CONNECT":
        return row["detail"]["host"].removesuffix(".origin.test")
    return row["content"]["path"][1:] if row["kind"] == "egress" else None


def repeated(items, most=1):
    return [item for item, count in collections.Counter(items).items() if count > most]


def left_open(rows):
    effects = (it for it in rows if it["kind"] in ("tool", "egress", "sandbox"))
    return {it["id"] for it in effects if it["decision"] == "allow"} - {it["of"] for it in rows}


def violations(effects, told, rows, committed, verifies):
    """What broke each promise. `committed` has Postgres's time for each index."""
    allowed, recorded = collections.defaultdict(collections.deque), {}
    for row in rows:
        allowed[key_of(row)].append(committed[row["index"]])
    # Each effect uses up a record of its own.
    for it in sorted(effects, key=lambda it: it.at):
        times = allowed[it.name]
        if times and times[0] < it.at:
            recorded[it] = times.popleft()

    def is_late(it):
        confirmed, was_suspended = told.frozen.get(it.crew, (it.at, False))
        # The limit of P4 for a door that is suspended between its check and its write.
        return it.at > confirmed and not (was_suspended and recorded.get(it, it.at) < confirmed)

    once = [it for it in map(key_of, rows) if it and ".held." not in it]
    held = [it.name for it in effects if it.kind == "held"]
    calls = [it.agent for it in effects if it.kind in ("free", "paid", "held")]
    paid = [it.crew for it in effects if it.kind == "paid"]
    found = {
        "unrecorded": [it for it in effects if it not in recorded],
        "lost": list(told.records - {(row["index"], row["id"]) for row in rows}),
        "doubled": repeated(row["id"] for row in rows) + repeated(once),
        "over budget": repeated(paid, PAID_CALLS) + repeated(calls, TOOL_CALLS),
        "approval reused": repeated(held) + list(set(held) - told.approved),
        "after a freeze": list(filter(is_late, effects)),
        "unverified": [] if verifies else ["the ledger"],
    }
    return {promise: cases for promise, cases in found.items() if cases}
