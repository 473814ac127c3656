"""The one connection pool to the model, shared by every session."""

import asyncio
import codecs
import io
import math
import select
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec

from tapdeck.interception.settings import ModelSettings
from tapdeck.interception.upstream.replicas import Replica, Replicas
from tapdeck.interception.upstream.servers import OTHER
from tapdeck.wire.chat import SSE_DONE
from tapdeck.wire.errors import ApiError, error_from_body

IDLE_CONNECTION = 4.0
"""vLLM closes an idle connection after 5 s, and a request sent at that moment is lost."""
BUSY = 8
"""With fewer calls under way, live events never wait."""
UNDELAYED_EVENTS = 2
"""The role and the first token."""
LIVE_INTERVAL = 0.08
HELD_INTERVAL = 0.48
"""Well below the gap that `PendingCall.hear` takes for a silence."""
ENCRYPTED_INTERVALS = ((0.3, 0.06), (3, 0.12), (math.inf, 0.24))
"""Pairs of a held reply's age and the interval until then. A short reply feels a delay most."""
MAX_REPLY_BYTES = 512 * 2**20
_PEEK = 32 * 1024
"""A stream with so many bytes waiting is read, before a full socket holds the server up."""

Take = Callable[[list[bytes]], None]


class Upstream:
    def __init__(self, settings: ModelSettings) -> None:
        self.model = settings.model
        self.server = OTHER
        """The probe finds out which kind it is."""
        # Servers give routed experts and sampling masks only with a whole reply.
        self.streams = not settings.whole_replies and not settings.records_arrays
        self.replicas = Replicas(settings.upstream, self._is_healthy)
        self._key = settings.upstream_key()
        self._stall_timeout = settings.stall_timeout
        self._open = asyncio.Event()
        self._open.set()
        rate = settings.requests_per_minute
        self._spacing = 60 / rate if rate else 0
        self._next_start = 0.0
        self._queue = asyncio.Lock()
        self._running: set[asyncio.Timeout] = set()
        self._live_streams = PausedStreams(tick=0.02)
        self._held_streams = PausedStreams(tick=0.06)
        authorization = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_CONNECTION),
            headers={"Content-Type": "application/json", **authorization},
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=settings.stall_timeout),
            proxy=_https_proxy(settings.upstream),
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=2**20,
        )

    async def close(self) -> None:
        await self.replicas.close()
        await self._http.close()

    @asynccontextmanager
    async def paused(self, *, reissue: bool) -> AsyncIterator[None]:
        """Inside the block no attempt runs."""
        self._open.clear()
        try:
            for scope in self._running if reissue else ():
                if not scope.expired():
                    scope.reschedule(0)
            while self._running:
                await asyncio.sleep(0.01)
            yield
        finally:
            self._open.set()

    async def keep_to_rate(self) -> None:
        """Wait until the limit on requests a minute allows one more."""
        if not self._spacing:
            return
        async with self._queue:
            while (early := self._next_start - time.monotonic()) > 0:
                await asyncio.sleep(early)
            self._next_start = time.monotonic() + self._spacing

    @asynccontextmanager
    async def attempt(self) -> AsyncIterator[None]:
        """Waits out a pause, and lets the next pause wait for the block or interrupt it."""
        await self.keep_to_rate()
        while not self._open.is_set():
            await self._open.wait()
            await self.keep_to_rate()  # Otherwise all that the pause held would go at once.
        try:
            async with asyncio.timeout(None) as scope:
                self._running.add(scope)
                try:
                    yield
                finally:
                    self._running.discard(scope)
        except TimeoutError:
            raise ApiError("reissued", "The call was stopped for a weight update.", 503) from None

    async def read(self, url: str, body: bytes | None = None, *, timeout: float | None) -> bytes:
        """GET, or POST if there is a body."""
        with self._as_refusals(url):
            method = "GET" if body is None else "POST"
            async with asyncio.timeout(timeout), self._send(method, url, body) as response:
                return await response.read()

    async def json(self, url: str, body: bytes | None = None, *, timeout: float | None = 10) -> Any:
        data = await self.read(url, body, timeout=timeout)
        try:
            return msgspec.json.decode(data) if data else None
        except (ValueError, RecursionError):
            raise ApiError("malformed_reply", f"{url} did not answer with JSON.") from None

    async def complete(
        self, url: str, body: bytes, take: Take, *, live: bool, max_tokens: int | None
    ) -> bool:
        """Hand `take` the data of the events as they come, or the one body. True if streamed."""
        with self._as_refusals(url):
            async with self._send("POST", url, body, max_tokens) as response:
                if response.content_type != "text/event-stream":
                    async with asyncio.timeout(self._stall_timeout):  # Keepalives do not count.
                        take([await response.read()])
                    return False
                await self._read_events(response, take, live=live)
                return True

    async def _read_events(
        self, response: aiohttp.ClientResponse, take: Take, *, live: bool
    ) -> None:
        parser = EventParser()
        content = response.content
        transport = response.connection.transport if response.connection else None
        streams = self._live_streams if live else self._held_streams
        is_encrypted = bool(transport and transport.get_extra_info("ssl_object"))
        started = heard = time.monotonic()
        seen = 0
        with streams.pausing(transport) as pause:
            while data := await content.readany():
                events = parser.feed(data)
                if SSE_DONE in events:
                    if before := events[: events.index(SSE_DONE)]:
                        take(before)
                    break
                now = time.monotonic()
                if events:
                    take(events)
                    seen += len(events)
                    heard = now
                elif now - heard > self._stall_timeout:  # Keepalives can outlast a gateway's model.
                    raise TimeoutError
                if content.total_bytes > MAX_REPLY_BYTES:
                    raise ApiError("malformed_reply", "The upstream's reply passed 512 MiB.")
                # After its last byte the connection may already serve another call.
                if events and seen >= UNDELAYED_EVENTS and not content.is_eof():
                    seconds = self._interval(now - started, live=live, is_encrypted=is_encrypted)
                    pause(min(seconds, self._stall_timeout / 4))
        if not content.at_eof():  # Only a connection that was read to its end is used again.
            with suppress(TimeoutError, aiohttp.ClientError):
                await asyncio.wait_for(content.read(), 0.1)

    def _interval(self, age: float, *, live: bool, is_encrypted: bool) -> float:
        """Seconds until a stream is read again. Only reading shows the end of an encrypted one."""
        if live and len(self._running) < BUSY:
            return 0
        if live:
            return LIVE_INTERVAL / 2 if is_encrypted else LIVE_INTERVAL
        if not is_encrypted:
            return HELD_INTERVAL
        return next(seconds for until, seconds in ENCRYPTED_INTERVALS if age < until)

    @asynccontextmanager
    async def _send(
        self, method: str, url: str, body: bytes | None, max_tokens: int | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self._http.request(method, url, data=body, allow_redirects=False) as response:
            if response.status != 200:
                said = await response.read()
                api_error = error_from_body(response.status, said, max_tokens, body or b"")
                api_error.retry_after = _seconds(response.headers.get("Retry-After"))
                raise api_error
            yield response

    @contextmanager
    def _as_refusals(self, url: str) -> Iterator[None]:
        try:
            yield
        except ApiError as api_error:
            if self._key:  # Some servers quote the key that they reject.
                api_error.message = api_error.message.replace(self._key, "[key]")
            raise
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise ApiError("unreachable", f"Cannot connect to {url}: {error}") from None
        except TimeoutError:
            raise ApiError("stalled", f"{url} went silent for too long.", 504) from None
        except (aiohttp.ClientError, OSError) as error:
            # Never the repr, which can hold the request's headers.
            cause = f"{type(error).__name__}: {error}"
            raise ApiError("connection_cut", f"The connection to {url} broke ({cause}).") from None

    async def _is_healthy(self, replica: Replica) -> bool:
        url = f"{replica.root}/health" if self.server.is_known else f"{replica.url}/models"
        try:
            await self.json(url)
        except ApiError as api_error:
            return api_error.status < 500 or api_error.kind == "malformed_reply"
        return True


def _https_proxy(urls: list[str]) -> str | None:
    """For a hosted API behind a company's proxy. aiohttp's own look-up runs at every request."""
    if urls and urls[0].startswith("https:") and not proxy_bypass(urlsplit(urls[0]).netloc):
        return getproxies().get("https")
    return None


def _seconds(retry_after: str | None) -> float | None:
    """`Retry-After` is a number of seconds or a date."""
    with suppress(TypeError, ValueError):
        return min(max(0.0, float(retry_after or "")), 86400)
    with suppress(TypeError, ValueError):
        return max(0.0, parsedate_to_datetime(retry_after or "").timestamp() - time.time())
    return None


class PausedStreams:
    """Most of a stream's cost is paid for each read, however little it brings. So events are left
    with the kernel for a while, and at each tick a peek shows which streams have ended."""

    def __init__(self, tick: float) -> None:
        self._tick = tick
        self._paused: dict[asyncio.Transport, tuple[socket.socket, float]] = {}
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def pausing(self, transport: asyncio.Transport | None) -> Iterator[Callable[[float], None]]:
        """Gives a function that pauses the stream for some seconds, or until it ends."""
        if transport is None or transport.is_closing():
            yield lambda seconds: None
            return
        # The transport's own socket object does not allow a peek, and a copy would cost a file.
        borrowed = socket.socket(fileno=transport.get_extra_info("socket").fileno())
        try:
            borrowed.setblocking(False)
            yield partial(self._pause, transport, borrowed)
        finally:
            borrowed.detach()
            if transport in self._paused and self._paused[transport][0] is borrowed:
                self._resume(transport)

    def _pause(self, transport: asyncio.Transport, borrowed: socket.socket, seconds: float) -> None:
        if seconds and not transport.is_closing():
            transport.pause_reading()
            self._paused[transport] = borrowed, time.monotonic() + seconds - self._tick / 2
            self._keep_ticking()

    def _keep_ticking(self) -> None:
        if self._paused and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._tick, self._on_tick)

    def _on_tick(self) -> None:
        self._timer = None
        now = time.monotonic()
        poll = select.poll()
        for transport, (borrowed, due) in list(self._paused.items()):
            if now >= due or transport.is_closing():  # Its descriptor may then be another's.
                self._resume(transport)
            else:
                poll.register(borrowed, select.POLLIN)
        states = dict(poll.poll(0))
        for transport, (borrowed, _) in list(self._paused.items()):
            state = states.get(borrowed.fileno())
            # A peek at a broken connection would clear the error that its transport must see.
            if state and (state != select.POLLIN or _cannot_wait(borrowed)):
                self._resume(transport)
        self._keep_ticking()

    def _resume(self, transport: asyncio.Transport) -> None:
        del self._paused[transport]
        if not transport.is_closing():
            transport.resume_reading()


def _cannot_wait(connection: socket.socket) -> bool:
    """Whether it has ended or filled up. A wrong guess changes only when it is read."""
    try:
        waiting = connection.recv(_PEEK, socket.MSG_PEEK)
    except OSError:
        return True
    has_ended = not waiting or waiting.endswith(b"0\r\n\r\n") or SSE_DONE in waiting[-16:]
    return has_ended or len(waiting) == _PEEK


class EventParser:
    """Gives each event's data, wherever the bytes are split and however the lines end."""

    def __init__(self) -> None:
        self._line: list[bytes] = []
        self._data: list[bytes] = []
        self._after_return = False
        self._at_start = True

    def feed(self, data: bytes) -> list[bytes]:
        if not data:
            return []
        skip = self._after_return and data.startswith(b"\n")
        self._after_return = data.endswith(b"\r")
        if skip:
            data = data[1:]
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = io.BytesIO(data).readlines()  # Far quicker than `split` on a long prompt's ids.
        unfinished = lines.pop() if lines and not data.endswith(b"\n") else b""
        if lines and self._line:
            lines[0] = b"".join([*self._line, lines[0]])
            self._line.clear()
        if unfinished:
            self._line.append(unfinished)
        if lines and self._at_start:
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
            self._at_start = False
        events = []
        for line in lines:
            if line == b"\n":
                if self._data:
                    events.append(b"\n".join(self._data))
                    self._data.clear()
            elif line.startswith(b"data: "):
                self._data.append(line[6:-1])
            elif line.startswith((b"data:", b"data\n")):
                self._data.append(line[5:-1])
        return events
