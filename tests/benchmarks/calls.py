"""Both ends of a cheap tool call, which take as little of the machine as Python can.

`serve` is an MCP server on its standard input and output. `call` prints the milliseconds that
the gateway takes over a fixed number of calls to it.
"""

import asyncio
import json
import os
import sys
import time
import urllib.parse

CALLS = 4000
CONNECTIONS = 16


def serve() -> None:
    info = {"name": "bench", "version": "1"}
    results = {
        "initialize": {
            "protocolVersion": "2025-11-25",
            "capabilities": {"tools": {}},
            "serverInfo": info,
        },
        "tools/list": {"tools": [{"name": "echo", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": "echoed"}]},
    }
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = results.get(request["method"], {})
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)


async def call(count: int) -> None:
    url = urllib.parse.urlsplit(os.environ["REDOUBT_MCP_URL"])
    params = {"name": "bench__echo", "arguments": {}}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    head = [
        f"POST {url.path} HTTP/1.1",
        f"host: {url.netloc}",
        "content-type: application/json",
        "accept: application/json, text/event-stream",
        f"content-length: {len(body)}",
    ]
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    for _ in range(count):
        writer.write("\r\n".join([*head, "", body]).encode())
        # A refusal never has this word, and ends the benchmark when the wait runs out.
        await reader.readuntil(b"echoed")


async def measure() -> None:
    await call(1)
    start = time.perf_counter()
    await asyncio.gather(*(call(CALLS // CONNECTIONS) for _ in range(CONNECTIONS)))
    print((time.perf_counter() - start) * 1000)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve()
    else:
        asyncio.run(asyncio.wait_for(measure(), 120))
