"""What a backend's reply says about the spans that were sent."""

import json
import re
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from replay.deliver.destination import JSON, PROTOBUF
from replay.deliver.http import Failure, Response

_ABOUT_THE_PROJECT = re.compile(
    r"project[_ ](name|lookup)|(resolv|creat)\w* project", re.IGNORECASE
)


class Outcome(Enum):
    ACCEPTED = auto()
    PARTIAL = auto()
    #: Nothing was stored, and the same request may succeed soon.
    BUSY = auto()
    #: It may or may not have been stored.
    DOUBT = auto()
    TOO_LARGE = auto()
    #: Nothing was stored, because of a span or of the request as a whole.
    REFUSED = auto()
    #: No request can succeed until a person acts. The second may have been stored.
    STOP = auto()
    STOP_IN_DOUBT = auto()


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str = ""
    retry_after: float = 0
    rejected: int = 0


def judge(reply: Response | Failure, is_future_agi: bool) -> Verdict:
    if isinstance(reply, Failure):
        if reply.lasting:
            return Verdict(Outcome.STOP_IN_DOUBT if reply.sent else Outcome.STOP, reply.reason)
        return Verdict(Outcome.DOUBT if reply.sent else Outcome.BUSY, reply.reason)
    status, said = reply.status, complaint(reply)
    if status == 200:
        return _judge_body(reply)
    if 200 < status < 300:
        return Verdict(Outcome.STOP_IN_DOUBT, f"{said} is not an OTLP reply")
    if 300 <= status < 400:
        return Verdict(
            Outcome.STOP, f"HTTP {status}: a redirect is never followed. Check the address"
        )
    if status in (401, 403):
        return Verdict(Outcome.STOP, f"the keys were refused ({said})")
    if status == 429 and is_future_agi:
        return Verdict(Outcome.STOP, f"the quota is used up, or usage is paused ({said})")
    if status in (408, 429, 503):
        return Verdict(Outcome.BUSY, said, reply.retry_after)
    if status == 413:
        return Verdict(Outcome.TOO_LARGE, said)
    if status in (400, 422) and not _ABOUT_THE_PROJECT.search(said):
        return Verdict(Outcome.REFUSED, said)
    if status >= 500 and status != 501:
        return Verdict(Outcome.DOUBT, said)
    return Verdict(Outcome.STOP, f"the request was refused ({said}). Check the configuration")


def complaint(reply: Response) -> str:
    """A `google.rpc.Status` is mostly its message, so the printable part serves for any body."""
    text = "" if "html" in reply.content_type else reply.body[:4096].decode(errors="ignore")
    words = "".join(c if c.isprintable() else " " for c in text).split()
    return " ".join([f"HTTP {reply.status}", *words])


def _judge_body(reply: Response) -> Verdict:
    parsed = _otlp_reply(reply)
    if parsed is None:
        kind = reply.content_type or "no content type"
        reason = f"the reply was 200 but not OTLP ({kind}). Is it a login page, or a wrong address?"
        return Verdict(Outcome.STOP_IN_DOUBT, reason)
    partial = parsed.partial_success
    if partial.rejected_spans > 0:
        return Verdict(Outcome.PARTIAL, partial.error_message, rejected=partial.rejected_spans)
    return Verdict(Outcome.ACCEPTED, partial.error_message)


def _otlp_reply(reply: Response) -> ExportTraceServiceResponse | None:
    with suppress(DecodeError, json_format.ParseError, ValueError, RecursionError):
        if reply.content_type == JSON and isinstance(found := json.loads(reply.body or "{}"), dict):
            # Unknown fields may be added to a reply, but one with nothing else is somebody else's.
            if not found or found.keys() & {"partialSuccess", "partial_success"}:
                return json_format.ParseDict(found, ExportTraceServiceResponse(), True)
        elif reply.content_type in (PROTOBUF, "application/protobuf", ""):
            parsed = ExportTraceServiceResponse.FromString(reply.body)
            if not reply.body or parsed.HasField("partial_success"):
                return parsed
    return None
