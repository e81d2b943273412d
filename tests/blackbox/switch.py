"""A network between named parts, any of which can be cut off."""

import asyncio
import contextlib
import threading


class Switch:
    """Each route is a loopback port that leads to a Unix socket. While it, or either of its ends,
    is in `cut`, it passes nothing and closes nothing, as a lost link does."""

    def __init__(self):
        self.cut, self.ports, self.servers = set(), {}, []
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()

    def wait(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop).result()

    def route(self, source, destination, path, listen=None):
        """Gives the route's address. With `listen`, it is that Unix socket and not a port."""

        async def flowing():
            while self.cut & {source, destination, (source, destination)}:
                await asyncio.sleep(0.02)

        async def pump(reader, writer):
            with contextlib.suppress(OSError):
                while data := await reader.read(1 << 16):
                    await flowing()
                    writer.write(data)
                    await writer.drain()
            await flowing()
            writer.close()

        async def carry(reader, writer):
            with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
                await flowing()
                far_reader, far_writer = await asyncio.open_unix_connection(path)
                await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

        if listen:
            self.servers.append(self.wait(asyncio.start_unix_server(carry, listen)))
            return listen
        if (source, destination) not in self.ports:
            self.servers.append(self.wait(asyncio.start_server(carry, "127.0.0.1", 0)))
            self.ports[source, destination] = self.servers[-1].sockets[0].getsockname()[1]
        return f"127.0.0.1:{self.ports[source, destination]}"

    def close(self):
        async def end():
            for server in self.servers:
                server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self.wait(end())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()
