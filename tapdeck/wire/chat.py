"""The chat completions protocol, which is also the base of the other dialects.

A dialect translates one request into a chat request, and the chat reply back. It holds no
policy: sessions, blame, limits and the tape see only chat completions.
"""

from typing import ClassVar

import msgspec

from tapdeck.types import Json
from tapdeck.wire.errors import ApiError
from tapdeck.wire.request import Request

encode = msgspec.json.encode

# Agents compact only when they recognise the wording, and they all know this one.
CONTEXT_FULL = "Your input exceeds the context window of this model."


SSE_COMMENT = b": keepalive\n\n"
SSE_DONE = b"[DONE]"


def sse_event(data: bytes, name: str | None = None) -> bytes:
    """`data` must be one line, as compact JSON always is."""
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data) if name else b"data: %b\n\n" % data


class Chat:
    route: ClassVar[str] = "chat"

    def __init__(self, body: bytes) -> None:
        """Raises `ApiError` if the request is bad or cannot be translated."""
        self.request = Request(body, text=self.route == "completions")
        options = self.request.fields.get("stream_options") or {}
        self._wants_usage = bool(options.get("include_usage"))

    def events(self, chunk: Json) -> bytes:
        """One chunk of a streamed reply. Chunks with a finish reason come only after the whole
        reply has proved sound."""
        if not chunk.get("choices") and chunk.get("usage") and not self._wants_usage:
            return b""
        return sse_event(encode(chunk))

    def relayed(self, chunks: list[bytes]) -> bytes:
        """The same for encoded chunks from before the end of a live reply."""
        return b"".join(map(sse_event, chunks))

    def ending(self, completion: Json) -> bytes:
        """What closes a good stream."""
        return sse_event(SSE_DONE)

    def keepalive(self) -> bytes:
        """Breaks a stream's silence, before or between its events."""
        return SSE_COMMENT

    def whole(self, completion: Json) -> bytes:
        """An unstreamed reply."""
        return encode(completion)

    def must_stream(self, api_error: ApiError) -> bool:
        """Whether this protocol reports the error as an event even before the stream has begun."""
        return False

    def error_event(self, api_error: ApiError) -> bytes:
        """What closes a stream that failed after its status was sent."""
        return sse_event(self.error_body(api_error))

    @classmethod
    def error_body(cls, api_error: ApiError) -> bytes:
        code: int | str = api_error.status
        message = api_error.message
        if api_error.kind == "context_full":
            code, message = "context_length_exceeded", f"{CONTEXT_FULL} {message}"
        elif api_error.status >= 500:  # In a stream, Pi goes by the words alone whether to retry.
            message = f"Upstream server error ({api_error.status}): {message}"
        elif api_error.status == 429:
            message = f"Rate limit (429): {message}"
        kind = "invalid_request_error" if api_error.status < 429 else "server_error"
        return encode({"error": {"message": message, "type": kind, "param": None, "code": code}})


class Completions(Chat):
    route = "completions"
