"""Get one sound reply from the upstream: shape the request, send it, retry it."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import msgspec

from tapdeck.interception.delivery import PendingCall
from tapdeck.interception.settings import ModelSettings
from tapdeck.interception.upstream.client import Upstream
from tapdeck.interception.upstream.derender import complete_from_ids
from tapdeck.interception.upstream.probe import Capabilities, probe, refused_field
from tapdeck.interception.upstream.replicas import Preference, Replica, Retries
from tapdeck.interception.upstream.splice import NotSpliced, Splicer
from tapdeck.interception.upstream.splice_check import check_splicing
from tapdeck.interception.upstream.template import CannotRender, PromptLengths, Template
from tapdeck.rollout.recorder import HeldRows, as_text
from tapdeck.rollout.tape import Stop, WeightSpan
from tapdeck.types import Json
from tapdeck.wire.errors import ApiError
from tapdeck.wire.reply import Assembler, Reply, is_last
from tapdeck.wire.request import Request

if TYPE_CHECKING:
    from tapdeck.interception.upstream.arrays import ArrayRequest

log = logging.getLogger(__name__)

NO_TOKEN_IDS = (
    "The upstream returns no token ids with logprobs. Use a recent vLLM or SGLang, or let "
    "tapdeck run without them by setting tokens to auto."
)
_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens")
_ANY_SERVER_ALLOWS = 4096
_SAME_ENDING = 8
"""Two renders of a prompt that end on so many equal ids are taken to have one tokenizer."""


@dataclass
class SamplerState:
    """What a session keeps from one call to the next."""

    replica: Replica | None = None
    tokens_left: int | None = None
    sampling: Json = field(default_factory=dict)
    """Fields that win over those that the run imposes."""
    held_rows: Callable[[bytes], HeldRows] = lambda prompt: HeldRows()
    """Tells for how much of a prompt the tape has routed experts."""
    wants_arrays: bool = True
    """False for a call that is not recorded."""
    preference: Preference | None = None
    splices: bool = False
    """Its prefix could be shown only as ids, so its later turns must be too."""
    is_inexact: bool = False
    """The server made other tokens of a recorded prompt."""

    @cached_property
    def splicer(self) -> Splicer:
        return Splicer()

    @cached_property
    def prompt_lengths(self) -> PromptLengths:
        return PromptLengths()


@dataclass
class _Plan:
    """What one attempt asks of the server."""

    template: Template
    capabilities: Capabilities
    records: bool
    """Whether it asks for token ids."""
    refused: frozenset[str]
    """The fields to leave out."""
    spliced: list[int] | None = None
    arrays: "ArrayRequest | None" = None
    limit: int | None = None
    limited_by: Stop | None = None
    """The limit of the rollout that set `limit`."""


class Sampler:
    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.upstream = Upstream(settings)
        self.capabilities: Capabilities | None = None
        self.version: str | None = None
        self.salt: str | None = None
        self._records_arrays = settings.records_arrays
        self._probing = asyncio.Lock()
        self._has_checked_splicing = False
        self._warned: set[str] = set()
        self._end_tokens: set[int] = set()
        """Those on which the model has ended a tool call of its own accord."""
        sampling = {"temperature": settings.temperature, "top_p": settings.top_p}
        self._imposed = {k: v for k, v in sampling.items() if v is not None} | settings.extra_body

    def new_weights(self, version: str | None, salt: str | None = None) -> None:
        """A new salt keeps the server from reusing a prefix cache that other weights made."""
        self.version = version
        self.salt = salt or secrets.token_hex(16)

    @property
    def context_length(self) -> int | None:
        served = (
            self.capabilities.context_lengths.get(self.upstream.model)
            if self.capabilities
            else None
        )
        return min(filter(None, [served, self.settings.context_length]), default=None)

    async def probed(self, replica: Replica, model: str | None = None) -> Capabilities:
        if self.capabilities is None:
            async with self._probing:
                if self.capabilities is None:
                    self.capabilities = await self._probe(replica, self.upstream.model or model)
        return self.capabilities

    async def _probe(self, replica: Replica, model: str | None) -> Capabilities:
        capabilities = await probe(self.upstream, replica, model, self.settings.tokens)
        if self.settings.splice:
            await self.check_splicing(replica, capabilities, model)
            for doubt in capabilities.splicing_doubts:
                log.warning("%s", doubt)
        return capabilities

    async def check_splicing(
        self, replica: Replica, capabilities: Capabilities, model: str | None = None
    ) -> None:
        listed = next((card["id"] for card in capabilities.models), None)
        fields = self._imposed | {"model": model or self.upstream.model or listed}
        await check_splicing(self.upstream, replica, fields, capabilities)
        self._has_checked_splicing = True

    async def count_tokens(self, request: Request) -> int:
        """The length of a prompt, by the upstream's own tokenizer and chat template."""
        replica = self.upstream.replicas.any_live()
        template = Template(self.upstream, replica, request, self._fields_of(request))
        try:
            return len(await template.render(template.messages()))
        except CannotRender:
            raise ApiError.invalid(
                "The upstream did not count this prompt. That needs its /tokenize."
            ) from None

    def _fields_of(self, request: Request) -> Json:
        """The request's fields, with those that the run imposes."""
        fields = request.fields | self._imposed
        if self.upstream.model:
            fields["model"] = self.upstream.model
        return fields

    async def sample(self, pending: PendingCall, state: SamplerState) -> Reply:
        replicas = self.upstream.replicas
        retries = Retries(self.settings, replicas, pending)

        async def attempt() -> Reply:
            state.replica = replica = replicas.assign(
                state.replica, move=retries.should_move, preference=state.preference
            )
            while (wait := replica.retry_after) > 0:
                await asyncio.sleep(wait)
            async with self.upstream.attempt():
                state.replica = replicas.assign(state.replica)  # A pause may have replaced it.
                with retries.attempt(state.replica, self.salt):
                    return await self._attempt(pending, state, state.replica)

        return await retries.run(attempt)

    async def try_once(self, pending: PendingCall, replica: Replica) -> Reply:
        """For a trial, which belongs to no session and is not retried."""
        return await self._attempt(pending, SamplerState(), replica)

    async def _attempt(self, pending: PendingCall, state: SamplerState, replica: Replica) -> Reply:
        request = pending.request
        version = self.version
        capabilities = await self.probed(replica, request.fields.get("model"))
        records = capabilities.token_ids is not False and request.has_one_prompt
        if self.settings.tokens == "require" and not records:
            raise ApiError.invalid(NO_TOKEN_IDS if request.has_one_prompt else "Send one prompt.")
        pending.fields = self._fields_of(request) | state.sampling
        template = Template(self.upstream, replica, request, pending.fields)
        plan = _Plan(template, capabilities, records, capabilities.refused_fields)
        is_as_recorded = pending.recorded_prompt and await self._use_recorded(pending, state, plan)
        if (self.settings.splice or state.splices) and not is_as_recorded:
            await self._splice(pending, state, plan)
        if self._records_arrays and state.wants_arrays:
            plan.arrays = self._array_request(state, plan)
        await self._limit_reply(state, plan)
        reply = await self._send_until_taken(pending, state, plan)
        if records and capabilities.token_ids is None:
            capabilities.token_ids = bool(reply.prompt_ids)
        pending.versions = [each for each in dict.fromkeys([version, self.version]) if each]
        pending.weight_versions = self._weight_versions(reply)
        if self.upstream.server.may_hide_cuts and reply.prompt_ids:
            self._reveal_cuts(pending, plan, reply)
        pending.cut_by = self._cut_by(reply, plan)
        self._remember(pending, state, plan, reply)
        return reply

    async def _use_recorded(self, pending: PendingCall, state: SamplerState, plan: _Plan) -> bool:
        """The messages give other ids if the prompt was spliced, or the template has a date."""
        recorded = pending.recorded_prompt or []
        if not plan.records or pending.request.is_text:
            return False
        try:
            rendered = await plan.template.render(plan.template.messages())
        except CannotRender:
            return False
        if rendered == recorded:
            return True
        if rendered[-_SAME_ENDING:] != recorded[-_SAME_ENDING:]:
            return False
        await self._check_splicing_once(plan)
        capabilities = plan.capabilities
        if capabilities.splicing_problem or (capabilities.derenders and pending.fields.get("stop")):
            return False
        plan.spliced = recorded
        state.splices = True
        return True

    async def _check_splicing_once(self, plan: _Plan) -> None:
        """For a run that does not splice, but has a prefix that needs it."""
        async with self._probing:
            if not self._has_checked_splicing:
                await self.check_splicing(plan.template.replica, plan.capabilities)

    def remember_recorded(self, pending: PendingCall, state: SamplerState, reply: Reply) -> None:
        """Let the next turn be spliced onto one from a tape, unless its ids may be another model's.
        The tape does not say whether a stop string ended it."""
        request = pending.request
        fields = self._fields_of(request) | state.sampling
        is_own = pending.resumed or pending.fields.get("model") == fields.get("model")
        if (self.settings.splice or state.splices) and is_own and not fields.get("stop"):
            template = Template(self.upstream, self.upstream.replicas.any_live(), request, fields)
            state.splicer.remember(template, reply, was_spliced=pending.spliced)

    async def _splice(self, pending: PendingCall, state: SamplerState, plan: _Plan) -> None:
        pending.not_spliced = None
        if not self.settings.splice:
            await self._check_splicing_once(plan)
        try:
            if problem := plan.capabilities.splicing_problem:
                raise NotSpliced("unsupported", problem)
            if not plan.records:
                raise NotSpliced("unsupported", "it gives no ids for it")
            if plan.capabilities.derenders and pending.fields.get("stop"):
                raise NotSpliced("unsupported", "it has stop strings")
            plan.spliced = await state.splicer.prompt(plan.template)
        except NotSpliced as error:
            self._note_not_spliced(pending, error)

    def _array_request(self, state: SamplerState, plan: _Plan) -> "ArrayRequest | None":
        from tapdeck.interception.upstream.arrays import ArrayRequest  # numpy is slow to import.

        if plan.template.request.is_text:
            self._warn_once("arrays", "A text completion gets no routed experts or sampling mask.")
            return None
        fields = plan.template.fields
        top_k = fields.get("top_k", 0) if self.settings.sampling_mask else 0
        if self.settings.sampling_mask and (top_k < 1 or fields.get("temperature") == 0):
            self._warn_once("mask", "A call at temperature 0 or without top_k gets no mask.")
            top_k = 0
        return ArrayRequest(self.settings, top_k, state.held_rows, plan.spliced)

    def _note_not_spliced(self, pending: PendingCall, error: NotSpliced) -> None:
        pending.not_spliced = error.reason
        if error.reason != "first_turn":
            self._warn_once(error.reason, f"A turn was not spliced, as {error}")

    def _remember(
        self, pending: PendingCall, state: SamplerState, plan: _Plan, reply: Reply
    ) -> None:
        """Keep what the next turn builds on."""
        pending.spliced = plan.spliced is not None and reply.prompt_ids == as_text(plan.spliced)
        if plan.spliced and not pending.spliced:
            self._note_not_spliced(pending, NotSpliced("unsupported", "it ignored the prompt ids"))
        if pending.recorded_prompt and reply.prompt_ids:
            state.is_inexact |= reply.prompt_ids != as_text(pending.recorded_prompt)
        if self.settings.splice or state.splices:
            state.splicer.remember(plan.template, reply, was_spliced=pending.spliced)
        length = (reply.completion.get("usage") or {}).get("prompt_tokens")
        if self.settings.context_length and length and not pending.spliced:
            state.prompt_lengths.remember(plan.template, length)

    async def _limit_reply(self, state: SamplerState, plan: _Plan) -> None:
        request = plan.template.request
        plan.limit = self.settings.max_reply_tokens or _asked_limit(request)
        largest = plan.limit or self.context_length or _ANY_SERVER_ALLOWS
        if state.tokens_left is not None and state.tokens_left <= largest:
            plan.limit = max(1, state.tokens_left // request.choices)
            plan.limited_by = "max_tokens"
        if self.settings.context_length:
            room = await self._room(state, plan)
            if room < 1:
                raise _too_long(self.settings.context_length)
            if room <= (plan.limit or room) and (plan.limit or room < self.settings.context_length):
                plan.limit = room
                plan.limited_by = "context_full"

    async def _room(self, state: SamplerState, plan: _Plan) -> int:
        """What the context leaves for a reply; all of it if the server cannot count the prompt."""
        context_length = self.context_length or 0
        if plan.spliced:
            return context_length - len(plan.spliced)
        can_count = self.upstream.server.is_known or plan.capabilities.token_ids
        if can_count and not plan.template.request.is_text:
            with suppress(CannotRender):
                length = await state.prompt_lengths.count(plan.template, context_length)
                return context_length - length
        return context_length

    async def _send_until_taken(
        self, pending: PendingCall, state: SamplerState, plan: _Plan
    ) -> Reply:
        """If the server refuses something that tapdeck put into the request, that is changed."""
        while True:
            _set_limit(pending.fields, plan)
            added = self._added_fields(plan)
            try:
                reply = await self._send(pending, plan, self._for_upstream(plan) | added)
            except ApiError as api_error:
                if not await self._adapt(state, plan, added, api_error):
                    raise
            else:
                break
        # Only a reply shows that the field was at fault, since an error can quote the request.
        for name in plan.refused - plan.capabilities.refused_fields:
            plan.capabilities.refused_fields |= {name}
            log.warning("The upstream refuses the field %s, so tapdeck does without it.", name)
        return reply

    async def _adapt(
        self, state: SamplerState, plan: _Plan, added: Json, api_error: ApiError
    ) -> bool:
        """Change the plan so that the server may take it. False if nothing can be changed."""
        request = plan.template.request
        room = self.upstream.server.room_in_error(api_error.message)
        if api_error.kind == "context_full" or room:
            # SGLang and older vLLMs refuse a prompt that fits if the limit does not fit beside it.
            is_ours = self.settings.max_reply_tokens or plan.limit != _asked_limit(request)
            if not is_ours or not plan.limit:
                return False
            room = room or await self._room(state, plan)
            if not 0 < room < plan.limit:
                return False
            plan.limit = room
            plan.limited_by = "context_full"
            return True
        optional = [name for name in added if name not in plan.template.fields]
        if plan.capabilities.token_ids:
            optional = [name for name in optional if name not in self._token_fields(request)]
        if not request.is_text and plan.refused.isdisjoint(_LIMIT_FIELDS):
            optional += [name for name in _LIMIT_FIELDS if name in plan.template.fields]
        if name := refused_field(api_error, optional):
            plan.refused |= {name}
        return name is not None

    def _for_upstream(self, plan: _Plan) -> Json:
        """The request's own fields."""
        sent = dict(plan.template.fields)
        if not self._streams(plan):
            sent.pop("stream", None)
            sent.pop("stream_options", None)
        if plan.records and "include_reasoning" in sent:
            sent["include_reasoning"] = True  # Without it, vLLM drops every id and logprob.
        if plan.spliced and not plan.capabilities.derenders:
            sent |= self.upstream.server.prompt_ids(plan.spliced)
        return sent

    def _added_fields(self, plan: _Plan) -> Json:
        """Those that serve the recording."""
        server = self.upstream.server
        added: Json = {}
        if self._streams(plan):
            options = plan.template.fields.get("stream_options") or {}
            added["stream_options"] = options | {"include_usage": True}
        token_fields = self._token_fields(plan.template.request)
        if plan.records and plan.refused.isdisjoint(token_fields):
            added |= token_fields | server.ask_for_versions
        if plan.arrays:
            added |= plan.arrays.fields(server)
        if self.salt and (plan.records or server.is_known):
            added["cache_salt"] = self.salt
        return {name: value for name, value in added.items() if name not in plan.refused}

    def _token_fields(self, request: Request) -> Json:
        server = self.upstream.server
        if request.is_text:
            return server.ask_for_text_tokens | {"logprobs": request.fields.get("logprobs") or 0}
        return server.ask_for_tokens

    def _streams(self, plan: _Plan) -> bool:
        derenders = plan.spliced and plan.capabilities.derenders
        return plan.template.request.stream and self.upstream.streams and not derenders

    async def _send(self, pending: PendingCall, plan: _Plan, sent: Json) -> Reply:
        request = pending.request
        replica = plan.template.replica
        limit = plan.limit
        assembler = Assembler(request, limit)
        translate = self.upstream.server.translate
        streams = self._streams(plan)
        live = streams and self.settings.delivery == "live"
        pending.last_chunks.clear()
        received: list[bytes] = []

        def take(events: list[bytes]) -> None:
            if plan.arrays:
                received.extend(events)
            for event in events:
                data = translate(event, request) if translate else event
                if token := assembler.add_token(data):
                    if live:
                        pending.chunks.append(msgspec.json.encode(token))
                    continue
                chunk = assembler.add(data)
                if pending.first_token is None:
                    pending.first_token = time.time() - pending.started
                if live and is_last(chunk):
                    pending.last_chunks.append(chunk)
                elif live:
                    pending.chunks.append(msgspec.json.encode(chunk))
            pending.hear()
            if live:
                pending.notify()

        url = f"{replica.url}/{'completions' if request.is_text else 'chat/completions'}"
        if plan.spliced and plan.capabilities.derenders:
            take([await complete_from_ids(plan.template, sent, plan.spliced)])
        else:
            body = request.body(sent)
            if not await self.upstream.complete(url, body, take, live=live, max_tokens=limit):
                pending.last_chunks.clear()  # It came whole, so it is no chunk.
        reply = assembler.finish(expect_ids=plan.records and bool(plan.capabilities.token_ids))
        if plan.arrays:
            pending.arrays = plan.arrays.take(received[-1], reply)
        return reply

    def _weight_versions(self, reply: Reply) -> list[list[WeightSpan]]:
        """For each choice, what the server said of the weights that sampled it."""
        said = [choice.get("weight_versions") or [] for choice in reply.completion["choices"]]
        if not any(said) or not reply.prompt_ids:
            return []
        with suppress(msgspec.ValidationError):
            versions = msgspec.convert(said, list[list[WeightSpan]])
            if all(map(_cover, versions, reply.token_ids)):
                return versions
        self._warn_once("versions", "The upstream's weight versions do not match its tokens.")
        return []

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s. This is said only once.", message.rstrip("."))

    def _reveal_cuts(self, pending: PendingCall, plan: _Plan, reply: Reply) -> None:
        """A tool call that fills all its room was cut, unless it ends as whole ones do."""
        prompt_length = reply.completion["usage"]["prompt_tokens"]
        room = self.context_length - prompt_length if self.context_length else math.inf
        room = min(room, plan.limit or room)
        for choice, ids in zip(reply.completion["choices"], reply.token_ids, strict=True):
            if choice["finish_reason"] != "tool_calls" or not ids:
                continue
            if len(ids) < room:
                self._end_tokens.add(ids[-1])
            elif ids[-1] not in self._end_tokens:
                held_back = [c for chunk in pending.last_chunks for c in chunk.get("choices") or ()]
                for each in [choice, *held_back]:
                    if each.get("finish_reason") and each.get("index", 0) == choice["index"]:
                        each["finish_reason"] = "length"

    def _cut_by(self, reply: Reply, plan: _Plan) -> Stop | None:
        usage = reply.completion.get("usage") or {}
        choices = reply.completion["choices"]
        sampled = (usage.get("completion_tokens") or 0) // len(choices)
        total = (usage.get("prompt_tokens") or 0) + sampled
        if self.settings.context_length and total > self.settings.context_length:
            raise _too_long(self.settings.context_length)  # The server could not count before.
        if choices[0]["finish_reason"] != "length":
            return None
        if self.context_length and total >= self.context_length:
            return "context_full"
        return plan.limited_by if plan.limit and sampled >= plan.limit else None


def _asked_limit(request: Request) -> int | None:
    limits = (request.fields.get(name) for name in _LIMIT_FIELDS)
    return next((limit for limit in limits if limit is not None), None)


def _set_limit(fields: Json, plan: _Plan) -> None:
    """Under the name that the client used, unless the server knows only the other one."""
    names = ["max_tokens", "max_completion_tokens"]
    for name in () if plan.template.request.is_text else plan.refused.intersection(names):
        names.remove(name)
        fields.pop(name, None)
    if plan.limit is not None:
        used = [name for name in names if name in fields]
        fields.update(dict.fromkeys(used or names[:1], plan.limit))


def _cover(spans: list[WeightSpan], tokens: list[int]) -> bool:
    """Whether the spans, if there are any, follow each other from the first token to the last."""
    starts = [span.start for span in spans]
    ends = [span.end for span in spans]
    return not spans or (ends == sorted(ends) and [*starts, len(tokens)] == [0, *ends])


def _too_long(length: int) -> ApiError:
    return ApiError("context_full", f"This model's maximum context length is {length} tokens.", 400)
