"""A paused stream is read when it is due, and at once when waiting would hold something up."""

import asyncio
import socket
import struct

import pytest
import uvloop

from tapdeck.interception.upstream.client import PausedStreams

EVENT = b"9\r\ndata: 1\n\n\r\n"
LOOPS = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


async def connected():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        return reader, writer, listener.accept()[0]


@LOOPS
@pytest.mark.parametrize("end", [b"0\r\n\r\n", b"data: [DONE]\n\n", EVENT * 3000], ids=len)
def test_events_wait_until_the_stream_ends_or_fills_up(run, end):
    async def main():
        reader, writer, server = await connected()
        with server, PausedStreams(tick=0.002).pausing(writer.transport) as pause:
            pause(3600)
            server.sendall(EVENT)
            await asyncio.sleep(0.02)
            assert not writer.transport.is_reading()
            server.sendall(end)
            assert await asyncio.wait_for(reader.readexactly(len(EVENT + end)), 20) == EVENT + end
        writer.close()

    run(main())


@LOOPS
@pytest.mark.parametrize("is_reset", [False, True])
def test_a_connection_that_is_lost_does_not_wait(run, is_reset):
    async def main():
        reader, writer, server = await connected()
        with PausedStreams(tick=0.002).pausing(writer.transport) as pause:
            pause(3600)
            server.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", is_reset, 0))
            server.close()
            with pytest.raises(ConnectionResetError if is_reset else asyncio.IncompleteReadError):
                await asyncio.wait_for(reader.readexactly(1), 20)
        writer.close()

    run(main())


@LOOPS
def test_reading_goes_on_when_it_is_due_and_after_the_block(run):
    async def main():
        reader, writer, server = await connected()
        with server:
            with PausedStreams(tick=0.002).pausing(writer.transport) as pause:
                pause(0.01)
                server.sendall(EVENT)
                assert await asyncio.wait_for(reader.read(99), 20) == EVENT
                pause(3600)
            server.sendall(EVENT)
            assert await asyncio.wait_for(reader.read(99), 20) == EVENT
        writer.close()

    run(main())
