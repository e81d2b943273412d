"""A network between named parts, any of which can be cut off."""

import asyncio
import collections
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

    def is_cut(self, source, destination):
        return bool(self.cut & {source, destination, (source, destination)})

    async def flowing(self, *ends):
        while self.is_cut(*ends):
            await asyncio.sleep(0.02)

    async def join(self, near, far, *ends):
        async def pump(reader, writer):
            with contextlib.suppress(OSError):
                while data := await reader.read(1 << 16):
                    await self.flowing(*ends)
                    writer.write(data)
                    await writer.drain()
            await self.flowing(*ends)
            writer.close()

        await asyncio.gather(pump(near[0], far[1]), pump(far[0], near[1]))

    def port(self, name, carry):
        if name not in self.ports:
            self.servers.append(self.wait(asyncio.start_server(carry, "127.0.0.1", 0)))
            self.ports[name] = self.servers[-1].sockets[0].getsockname()[1]
        return f"127.0.0.1:{self.ports[name]}"

    def route(self, source, destination, path, listen=None):
        """Gives the route's address. With `listen`, it is that Unix socket and not a port."""

        async def carry(reader, writer):
            with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
                await self.flowing(source, destination)
                far = await asyncio.open_unix_connection(path)
                await self.join((reader, writer), far, source, destination)

        if listen:
            self.servers.append(self.wait(asyncio.start_unix_server(carry, listen)))
            return listen
        return self.port((source, destination), carry)

    def balance(self, paths):
        """One address for the parts that `paths` names. Each connection goes to the next of them
        that listens and is not cut off from "balancer"."""
        turns = collections.deque(paths)

        async def carry(reader, writer):
            with contextlib.suppress(asyncio.CancelledError), contextlib.closing(writer):
                turns.rotate()
                for part in [it for it in turns if not self.is_cut("balancer", it)]:
                    with contextlib.suppress(OSError):
                        far = await asyncio.open_unix_connection(paths[part])
                        return await self.join((reader, writer), far, "balancer", part)

        return self.port(("balancer", *paths), carry)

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
