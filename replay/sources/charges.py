"""Usage that is stated anywhere but on a reply, brought into the agents' usual shape."""

from typing import Any, NamedTuple

from replay.formats.jsonl import Parser
from replay.formats.session import Entry, ImageDetails, Message, ProviderUsage, Usage
from replay.sources.details import Details

#: Tools that report their subagents' usage, also where no `details` say so. The last three are
#: tintinweb's, and format 1 recordings kept no details of the first two, which are pi-subagents'.
DELEGATING_TOOLS = ("subagent", "bg_wait", "Agent", "get_subagent_result", "steer_subagent")
_IMAGE = Parser(ImageDetails)


class Charge(NamedTuple):
    usage: Usage
    #: Columns of `charges`.
    cells: dict[str, Any]


def charge_of_entry(entry: Entry) -> Charge | None:
    """Of a compaction, a branch summary or a usage entry."""
    purpose = entry.purpose or entry.kind or entry.type
    cells = {"provider": entry.provider, "model": entry.model, "api": entry.api}
    cells |= {"stop_reason": entry.stop_reason, "purpose": purpose}
    usage = entry.usage or _server_compaction(entry)
    sums_up = entry.type == "usage" and entry.kind == "subagent"
    return Charge(usage, cells | {"origin": "summary" if sums_up else "call"}) if usage else None


def _server_compaction(entry: Entry) -> Usage | None:
    """Anthropic's route keeps only the size of the prompt."""
    kept = entry.preserve_data
    if not (call := kept and (kept.openai_remote_compaction or kept.anthropic_compaction)):
        return None
    if call.usage:
        return _from_provider(call.usage)
    return Usage(input=call.used_tokens) if call.used_tokens else None


def charges_of_result(result: Message, details: Details | None) -> list[Charge]:
    charges = []
    if result.usage:
        bare = not result.details or bytes(result.details) == b"null"
        sums_up = bool(details and (details.names_an_agent or details.replies))
        sums_up |= bare and result.tool_name in DELEGATING_TOOLS
        origin = "summary" if sums_up else "call"
        charges.append(Charge(result.usage, {"origin": origin, "purpose": "tool"}))
    elif result.tool_name == "generate_image":
        charges += _charges_of_image(_IMAGE.one(result.details) or ImageDetails())
    if not details:
        return charges
    for number, child in details.children():
        cells = {"child_file": child.file, "provider": child.provider, "model": child.model}
        charges.append(Charge(child.usage or Usage(), cells | {"origin": "child", "child": number}))
    return charges + [_quoted(child, reply) for child, reply in details.replies]


def _charges_of_image(image: ImageDetails) -> list[Charge]:
    cells = {"provider": image.provider, "model": image.model, "purpose": "tool", "origin": "call"}
    return [Charge(_from_provider(image.usage), cells)] if image.usage else []


def _quoted(child: int | None, reply: Message) -> Charge:
    fields = ("provider", "model", "api", "stop_reason", "response_id")
    cells = {name: getattr(reply, name) for name in fields}
    cells |= {"quoted_stamp": reply.timestamp, "duration": reply.duration_ms or reply.duration}
    cells |= {"origin": "quote", "child": child, "purpose": "subagent"}
    return Charge(reply.usage or Usage(), cells)


def _from_provider(stated: ProviderUsage) -> Usage:
    """A provider's input includes the cache, which the total then shows."""
    inputs = stated.input_tokens or stated.responses_input or stated.gemini_input or 0
    outputs = stated.output_tokens or stated.responses_output or stated.gemini_output or 0
    total = stated.gemini_total or inputs + outputs
    return Usage(inputs, outputs, stated.cached_input_tokens, total_tokens=total)
