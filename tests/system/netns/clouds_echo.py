"""The echo server of clouds-faults, and its clients: clouds_echo.py COMMAND HOST PORT [ARGUMENT...]"""

import asyncio
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable

Address = tuple[str, int]
Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]
MIB = 1 << 20


async def echo(connection: Connection, size: int = 64) -> None:
    reader, writer = connection
    sent = os.urandom(size)
    writer.write(sent)
    assert await reader.readexactly(size) == sent, "the echo differs"


async def once(address: Address, size: int = 64) -> None:
    """One new connection echoes."""
    connection = await asyncio.open_connection(*address)
    await echo(connection, size)
    connection[1].close()


async def serve(address: Address) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while data := await reader.read(65536):
                writer.write(data)
                await writer.drain()
        except ConnectionError:
            pass
        writer.close()

    await (await asyncio.start_server(answer, *address, backlog=8192)).serve_forever()


async def refused(address: Address) -> None:
    """The connection is reset."""
    try:
        await once(address)
    except ConnectionError:
        return
    sys.exit("the connection was served")


async def beside(address: Address, *command: str) -> None:
    """The command succeeds, and harms neither an open connection nor the next one."""
    connection = await asyncio.open_connection(*address)
    await echo(connection)
    assert await (await asyncio.create_subprocess_exec(*command)).wait() == 0, f"{command} failed"
    await echo(connection)
    await once(address)


async def failover(address: Address, pid: str) -> None:
    """From 2 s after the process is killed, at the latest, 50 new connections in a row work."""
    await once(address)
    os.kill(int(pid), signal.SIGKILL)
    killed = time.monotonic()
    failures = 0
    served: list[float] = []
    while len(served) < 50:
        try:
            await asyncio.wait_for(once(address), 2)
            served.append(time.monotonic() - killed)
        except (OSError, EOFError):
            failures += 1
            served.clear()
            assert time.monotonic() - killed < 2, "connections still fail after 2 s"
            await asyncio.sleep(0.02)
    print(f"served again after {served[0] * 1000:.0f} ms; {failures} failed")
    assert served[0] < 2


async def crowd(address: Address, count: str) -> None:
    """That many connections are open at once, and then all echo together."""
    address = (socket.gethostbyname(address[0]), address[1])
    # An importer gives each opening 10 s, so one burst would only test how busy this machine is.
    opening = asyncio.Semaphore(250)

    async def connect() -> Connection:
        async with opening:
            connection = await asyncio.open_connection(*address)
            await echo(connection)
            return connection

    connections = await asyncio.gather(*(connect() for _ in range(int(count))))
    await asyncio.gather(*(echo(connection, 4096) for connection in connections))


async def stall(address: Address) -> None:
    """Callers that do not read are stopped, others are served meanwhile, and nothing is lost."""
    block = os.urandom(MIB)

    async def fill(writer: asyncio.StreamWriter) -> int:
        for blocks in range(1, 128):
            writer.write(block)
            try:
                await asyncio.wait_for(writer.drain(), 1)
            except TimeoutError:
                return blocks
        sys.exit("no back-pressure after 128 MiB")

    stalled = [await asyncio.open_connection(*address) for _ in range(4)]
    counts = await asyncio.gather(*(fill(writer) for _, writer in stalled))
    await asyncio.gather(*(once(address, MIB) for _ in range(10)))
    for (reader, writer), count in zip(stalled, counts):
        writer.write_eof()
        assert await reader.read() == block * count, "a stalled connection lost data"


def main(name: str, host: str, port: str, *arguments: str) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    commands: list[Callable[..., Awaitable[None]]] = [serve, once, refused, beside, failover, crowd, stall]
    command = {command.__name__: command for command in commands}[name]
    asyncio.run(asyncio.wait_for(command((host, int(port)), *arguments), None if command is serve else 120))


if __name__ == "__main__":
    main(*sys.argv[1:])
