"""Tool calls, tunnels and requests."""

import os
import re
import shutil
import urllib.parse
from functools import partial
from pathlib import Path

import peers
from figures import compare, report, state, timed
from stage import LOAD, Stage, database, figure, postgres, psql, redoubt
from stops import freeze, in_use, start_runs

ROUNDS = 7
ALONE = ["-clients=1", "-for=1s"]


def insert_once(stage: Stage) -> float:
    """The mean, in milliseconds, of a row of about a record's size."""
    Path("insert.sql").write_text("INSERT INTO plain (body) VALUES (repeat('x', 500))")
    flags = ["-n", "-M", "prepared", "-T", "1", "-f", "insert.sql"]
    output = timed([postgres("pgbench"), *database(stage.home), *flags, "postgres"])[1]
    return float(re.findall(r"latency average = (\S+)", output)[0])


def calls(stage: Stage) -> None:
    direct = [LOAD, "calls", "-tool=echo", f"-url=http://127.0.0.1:{stage.port}/mcp"]
    with peers.fastmcp(stage) as url:
        compare(
            "Tool calls a second, 32 clients, HTTP upstream, beside FastMCP's proxy",
            lambda: figure(stage.sandboxed(stage.remote_tool, "calls")),
            lambda: figure([*direct, f"-url={url}"]),
            ROUNDS,
            "≥ 20",
        )
    state("The same clients straight to that upstream", figure(direct))
    timed([*psql(stage.home), "-c", "CREATE TABLE plain (id bigserial PRIMARY KEY, body text)"])

    def added(tool: str) -> float:
        through = figure(stage.sandboxed(tool, "calls", *ALONE), "median_ms")
        # The stdio server's own time is left in, since the generator cannot call it directly.
        return through - (
            figure([*direct, *ALONE], "median_ms") if tool == stage.remote_tool else 0
        )

    for kind, tool in (("an HTTP", stage.remote_tool), ("a stdio", stage.local_tool)):
        name = f"ms added to one call of {kind} server, beside one committed insert"
        compare(name, partial(added, tool), lambda: insert_once(stage), ROUNDS, "≤ 4")
    compare(
        "Calls a second to a stdio server under a budget, beside none",
        lambda: figure(
            stage.sandboxed("limits.tool_calls = 1_000_000\n" + stage.local_tool, "calls")
        ),
        lambda: figure(stage.sandboxed(stage.local_tool, "calls")),
        ROUNDS,
        "≥ 0.85",
    )


def tunnels(stage: Stage) -> None:
    token = stage.token(stage.host)
    door = urllib.parse.urlsplit(token["proxy"])
    ours = [f"-proxy={door.hostname}:{door.port}"]
    ours += [f"-header=proxy-authorization: Bearer {token['token']}"]
    works = {
        "New tunnels a second": (["tunnels", f"-url={stage.url}"], "per_second"),
        "MB/s through a tunnel": (["bulk", f"-url={stage.url}", *ALONE], "bulk_mb_per_second"),
    }
    with peers.squid() as proxy:
        for name, (words, key) in works.items():
            peer = partial(figure, [LOAD, *words, f"-proxy={proxy}"], key)
            at_the_port = partial(figure, [LOAD, *words, *ours], key)
            compare(f"{name} at the `egress` port, beside squid", at_the_port, peer, ROUNDS, "≥ 1")
            inside = partial(figure, stage.sandboxed(stage.host, *words), key)
            compare("The same from inside a sandbox", inside, peer, ROUNDS)
            direct = [LOAD, *words, "-proxy=", f"-url=http://127.0.0.1:{stage.port}/"]
            state("The same with no proxy", figure(direct, key))


def router(stage: Stage) -> None:
    """Each side carries requests between one sandbox and this host, and records each."""
    os.mkdir("bench")
    shutil.copy(LOAD, "bench")
    Path("bench/profile.toml").write_text('scope = "routed"\ningress.port = 8000')
    Path("bench/release.toml").write_text(
        'name = "bench"\nversion = "1"\nprofile = "profile.toml"\n'
        'command = ["./load", "serve", "127.0.0.1:8000"]'
    )
    for words in (["sign", "bench"], ["submit", "bench"], ["promote", "bench@1"]):
        redoubt("release", *words)
    opened = redoubt("release", "open", "bench")
    inward = [LOAD, "requests", "-proxy=", f"-url={opened['url']}"]
    compare(
        "Requests a second in through the router, beside out through `egress`",
        lambda: figure([*inward, f"-header=authorization: Bearer {opened['key']}"]),
        lambda: figure(stage.sandboxed(stage.host, "requests", f"-url={stage.url}")),
        ROUNDS,
        "≥ 0.5",
    )


def grants(stage: Stage) -> None:
    def profile(count: int) -> str:
        others = (f'[[egress]]\nhost = "other-{it}.test"\n' for it in range(count - 1))
        return "".join(others) + stage.host

    def latency(count: int) -> float:
        words = ["tunnels", f"-url={stage.url}", *ALONE]
        return figure(stage.sandboxed(profile(count), *words), "median_ms")

    def memory(count: int) -> float:
        """Each run has been through the door, which has then read its profile."""
        before, script = in_use(), f"curl -sf {stage.url} && exec sleep 600"
        start_runs(100, ["--profile", stage.profile(profile(count))], ["sh", "-c", script])
        return (in_use() - before) / 100

    memory(1)
    few, many = memory(10), memory(100)
    report("MB for each run under 100 grants, beside 10", [(many, few)], "≤ 10")
    freeze(300)

    name = "ms for a tunnel under 100 grants, beside 10"
    compare(name, lambda: latency(100), lambda: latency(10), ROUNDS, "≤ 10")


def floods(stage: Stage) -> None:
    quiet = stage.sandboxed(stage.host, "requests", f"-url={stage.url}", *ALONE)

    def latency(kind: str, clients: int) -> float:
        profile = stage.host if kind == "requests" else "version = 1"
        with stage.flood(profile, kind, f"-url={stage.url}", f"-clients={clients}"):
            return figure(quiet, "median_ms")

    for kind in ("requests", "refusals"):
        name = f"ms for a request while another run has 1,000 {kind} in flight, beside 32"
        compare(name, partial(latency, kind, 1000), partial(latency, kind, 32), 3, "≤ 5")
