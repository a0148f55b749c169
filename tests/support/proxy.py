"""A TCP proxy on loopback that stands in for a slow or broken network."""

import asyncio
import contextlib
import threading
import time

from walbeam.demo.servers import HOST

_CHUNK = 256 * 1024
_CHUNKS_IN_FLIGHT = 1024


class Proxy:
    """Forwards `port` to a server's port, and holds every byte back for `delay` seconds in each direction."""

    def __init__(self, server_port, delay=0.0):
        self.delay = delay
        self._server_port = server_port
        self._refusing = False
        self._links = set()
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._loop = asyncio.new_event_loop()
        self._listener = self._loop.run_until_complete(asyncio.start_server(self._link, HOST, 0, limit=_CHUNK))
        self.port = self._listener.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._listener.close)
        self.refuse()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def drop(self):
        """Cut the open connections. New ones work."""
        asyncio.run_coroutine_threadsafe(self._drop(), self._loop).result()

    def refuse(self):
        """Cut the open connections, and each new one until `resume`."""
        self._refusing = True
        self.drop()

    def silence(self):
        """Pass nothing on, not even the end of a connection, until `resume`."""
        self._loop.call_soon_threadsafe(self._flowing.clear)

    def resume(self):
        self._refusing = False
        self._loop.call_soon_threadsafe(self._flowing.set)

    async def _drop(self):
        for link in self._links:
            link.cancel()
        await asyncio.gather(*self._links, return_exceptions=True)

    async def _link(self, from_client, to_client):
        self._links.add(asyncio.current_task())
        writers = [to_client]
        try:
            if not self._refusing:
                from_server, to_server = await asyncio.open_connection(HOST, self._server_port, limit=_CHUNK)
                writers.append(to_server)
                async with asyncio.TaskGroup() as tasks:
                    for reader, writer in ((from_client, to_server), (from_server, to_client)):
                        in_flight = asyncio.Queue(_CHUNKS_IN_FLIGHT)
                        tasks.create_task(self._receive(reader, in_flight))
                        tasks.create_task(self._deliver(in_flight, writer))
        except* (OSError, asyncio.CancelledError):
            pass  # either end went away, or the link was dropped
        finally:
            for writer in writers:
                writer.transport.abort()
            self._links.discard(asyncio.current_task())

    async def _receive(self, reader, in_flight):
        with contextlib.suppress(OSError):
            while chunk := await reader.read(_CHUNK):
                await in_flight.put((time.monotonic() + self.delay, chunk))
        await in_flight.put((time.monotonic() + self.delay, b""))

    async def _deliver(self, in_flight, writer):
        while True:
            due, chunk = await in_flight.get()
            if (wait := due - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            await self._flowing.wait()
            if not chunk:
                writer.close()
                await writer.wait_closed()
                return
            writer.write(chunk)
            await writer.drain()
