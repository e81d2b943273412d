"""Both ends of a cheap HTTP request, which take as little of the machine as Python can.

`serve PORT` answers on loopback, and prints its port. `send ADDRESS TARGET [HEADER]` prints the
milliseconds that a fixed number of requests take.
"""

import asyncio
import contextlib
import sys
import time

REQUESTS = 4000
CONNECTIONS = 16


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while await reader.readuntil(b"\r\n\r\n"):
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 8\r\n\r\nanswered")
    writer.close()


async def serve(port: int) -> None:
    server = await asyncio.start_server(answer, "127.0.0.1", port)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


async def send(count: int, address: str, target: str, *headers: str) -> None:
    host, port = address.rsplit(":", 1)
    request = "\r\n".join([f"GET {target} HTTP/1.1", "host: bench", *headers, "", ""]).encode()
    reader, writer = await asyncio.open_connection(host, int(port))
    for _ in range(count):
        writer.write(request)
        # A refusal never ends so, and ends the benchmark when the wait runs out.
        await reader.readuntil(b"\r\n\r\nanswered")


async def measure(*terms: str) -> None:
    await send(1, *terms)
    start = time.perf_counter()
    await asyncio.gather(*(send(REQUESTS // CONNECTIONS, *terms) for _ in range(CONNECTIONS)))
    print((time.perf_counter() - start) * 1000)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        asyncio.run(serve(int(sys.argv[2])))
    else:
        asyncio.run(asyncio.wait_for(measure(*sys.argv[2:]), 120))
