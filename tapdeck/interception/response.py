"""Write one call's reply to one client, and say exactly which write failed."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from aiohttp import web

from tapdeck.interception.delivery import PendingCall
from tapdeck.interception.session import SessionState
from tapdeck.rollout.failure import Failure
from tapdeck.wire.chat import Chat
from tapdeck.wire.errors import ApiError
from tapdeck.wire.reply import chunks_of, is_last

_STREAM = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_JSON = {"Content-Type": "application/json"}
_ALWAYS_FITS = 16 * 1024


def error_response(dialect: type[Chat], api_error: ApiError) -> web.Response:
    headers = dict(_JSON)
    if api_error.retry_after is not None:
        headers["Retry-After"] = str(math.ceil(api_error.retry_after))
    return web.Response(
        body=dialect.error_body(api_error), status=api_error.status, headers=headers
    )


def _keeps_up(transport: asyncio.Transport) -> bool:
    return not transport.is_closing() and not transport.get_write_buffer_size()


class ResponseWriter:
    def __init__(self, client: web.Request, dialect: Chat, session: SessionState) -> None:
        self._client = client
        self._dialect = dialect
        self._session = session
        self._settings = session.server.settings
        self._streams = dialect.request.stream
        self._response = web.StreamResponse(headers=_STREAM if self._streams else _JSON)
        self._woken = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._began = self._last_write = time.monotonic()
        self._phase = "headers"
        self._sent = 0
        self._aborted = False
        self._relayed: PendingCall | None = None
        """The call whose events `wake` may write itself, once a chunked stream has begun."""

    @property
    def connected(self) -> bool:
        transport = self._client.transport
        return transport is not None and not transport.is_closing()

    def wake(self) -> None:
        """Live events go straight to a client that keeps up, as a task switch costs more."""
        pending = self._relayed
        transport = self._client.transport
        if pending is None or pending.done or transport is None or not _keeps_up(transport):
            self._woken.set()
        elif data := self._unsent(pending):
            transport.write(b"%x\r\n%b\r\n" % (len(data), data))  # One HTTP chunk.
            self._last_write = time.monotonic()

    def abort(self) -> None:
        self._aborted = True
        if self._client.transport:
            self._client.transport.abort()

    async def deliver(self, pending: PendingCall) -> web.StreamResponse:
        pending.join(self)
        self._session.listeners.add(self)
        try:
            await self._follow(pending)
            if pending.error:
                if pending.error.kind == "session_ended" and self.connected:
                    self._phase = "data" if self._response.prepared else "headers"
                    self._session.record_failed_write(pending, self._failure(pending.error))
                return await self._refuse(pending.error)
            await self._finish(pending)
            self._session.deliveries.delivered(pending)
        except (OSError, TimeoutError) as error:
            self.abort()
            self._session.record_failed_write(pending, self._failure(error))
        finally:
            if self._timer:
                self._timer.cancel()
            pending.leave(self)
            self._session.listeners.discard(self)
        return self._response

    async def _follow(self, pending: PendingCall) -> None:
        """Headers wait for the first event or keepalive, so a quick failure keeps its status."""
        while not pending.done:
            self._woken.clear()
            until_keepalive = self._last_write + self._settings.keepalive - time.monotonic()
            if self._sent < len(pending.chunks):
                await self._send_chunks(pending)
            elif until_keepalive <= 0:
                await self._write("keepalive", self._dialect.keepalive() if self._streams else b" ")
            else:
                if self._timer is None:  # One timer for each interval, not one for each event.
                    self._timer = asyncio.get_running_loop().call_later(
                        until_keepalive, self._on_timer
                    )
                await self._woken.wait()
        if self._response.prepared and self._sent < len(pending.chunks):
            await self._send_chunks(pending)

    def _on_timer(self) -> None:
        self._timer = None
        self._woken.set()

    async def _send_chunks(self, pending: PendingCall) -> None:
        await self._write("data", self._unsent(pending))
        if self._response.headers.get("Transfer-Encoding") == "chunked":
            self._relayed = pending

    def _unsent(self, pending: PendingCall) -> bytes:
        chunks = pending.chunks[self._sent :]
        self._sent = len(pending.chunks)
        return self._dialect.relayed(chunks)

    async def _finish(self, pending: PendingCall) -> None:
        completion = pending.completion or {}
        if not self._streams:
            body = self._dialect.whole(completion)
            if not self._response.prepared:
                self._response.content_length = len(body)
            await self._write("data", body, last=True)
            return
        unsent = self._unsent(pending) if pending.last_chunks else b""
        chunks = pending.last_chunks or chunks_of(completion)
        cut = next(n for n, chunk in enumerate(chunks) if is_last(chunk))
        await self._write("data", unsent + b"".join(map(self._dialect.events, chunks[:cut])))
        # One write, as a client may hang up as soon as it has read the finish reason.
        ending = b"".join(map(self._dialect.events, chunks[cut:]))
        ending += self._dialect.ending(completion)
        await self._write("end_of_stream", ending, last=True)

    async def _refuse(self, api_error: ApiError) -> web.StreamResponse:
        if not self._response.prepared and not self._dialect.must_stream(api_error):
            self._require_client()
            return error_response(type(self._dialect), api_error)
        if self._streams:
            await self._write("data", self._dialect.error_event(api_error), last=True)
        else:  # Behind status 200 a whole error body would pass for a reply, so leave it open.
            await self._write("data", self._dialect.error_body(api_error))
            if self._client.transport:
                self._client.transport.close()
        return self._response

    async def _write(self, phase: str, data: bytes, *, last: bool = False) -> None:
        if not data and not last:
            return
        if not self._response.prepared:
            self._phase = "headers"
            self._require_client()
            await self._response.prepare(self._client)
        self._phase = phase
        transport = self._require_client()
        write: Callable[[bytes], Awaitable[None]]
        write = self._response.write_eof if last else self._response.write
        if len(data) < _ALWAYS_FITS and not transport.get_write_buffer_size():
            await write(data)  # It cannot block, and a time limit costs more than the write.
        else:
            async with asyncio.timeout(self._settings.stall_timeout):
                await write(data)
            if self._aborted:
                raise ConnectionAbortedError("the client did not read it in time")
        self._last_write = time.monotonic()

    def _require_client(self) -> asyncio.Transport:
        transport = self._client.transport
        if transport is None or transport.is_closing():
            raise ConnectionResetError("the client had closed the connection")
        return transport

    def _failure(self, error: Exception) -> Failure:
        cause = f"{type(error).__name__}: {str(error) or 'the client did not read it'}"
        waited = time.monotonic() - self._began
        message = (
            f"Could not write the {self._phase.replace('_', ' ')} after {waited:.1f} s ({cause})."
        )
        return Failure("interception", f"write_{self._phase}", message)
