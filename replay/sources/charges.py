"""Usage that is stated anywhere but on a reply, brought into the agents' usual shape."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from replay.formats.jsonl import Parser
from replay.formats.session import Entry, ImageDetails, Message, ProviderUsage, Usage
from replay.sources.details import Details

#: tintinweb's extension hangs its subagents' usage on these, and says so in no `details`.
POOLING_TOOLS = ("get_subagent_result", "steer_subagent", "SubagentWorkflow")
#: These say so, but format 1 recordings kept no `details` of them.
DELEGATING_TOOLS = ("subagent", "bg_wait", "Agent")
_IMAGE = Parser(ImageDetails)


class Charge(NamedTuple):
    usage: Usage
    #: Columns of `charges`.
    cells: dict[str, Any]


def charge_of_entry(entry: Entry) -> Charge | None:
    """The usage that a compaction, a branch summary or a usage entry states, if any."""
    purpose = entry.purpose or entry.kind or entry.type
    cells = {"provider": entry.provider, "model": entry.model, "api": entry.api}
    cells |= {"stop_reason": entry.stop_reason, "purpose": purpose}
    usage = entry.usage or _server_compaction(entry)
    is_summary = entry.type == "usage" and entry.kind == "subagent"
    return Charge(usage, cells | {"origin": "summary" if is_summary else "call"}) if usage else None


def _server_compaction(entry: Entry) -> Usage | None:
    """The usage of a compaction that the provider's server made, if any.

    Anthropic's route keeps only the size of the prompt.
    """
    kept = entry.preserve_data
    if not (call := kept and (kept.openai_remote_compaction or kept.anthropic_compaction)):
        return None
    if call.usage:
        return _from_provider(call.usage)
    return Usage(input=call.used_tokens) if call.used_tokens else None


def charges_of_result(result: Message, details: Details) -> Iterator[Charge]:
    if result.usage:
        origin = "summary" if _sums_up(result, details) else "call"
        yield Charge(result.usage, {"origin": origin, "purpose": "tool"})
        for file, provider, model, usage, run in details.children():
            cells = {"child_file": file, "provider": provider, "model": model, "run": run}
            yield Charge(usage or Usage(), cells | {"origin": "child"})
    elif result.tool_name == "generate_image":
        yield from _charges_of_image(_IMAGE.one(result.details) or ImageDetails())
    yield from (_quoted(file, reply) for file, reply in details.replies)


def _sums_up(result: Message, details: Details) -> bool:
    by_name = POOLING_TOOLS if result.details else POOLING_TOOLS + DELEGATING_TOOLS
    return details.names_an_agent or bool(details.replies) or result.tool_name in by_name


def _charges_of_image(image: ImageDetails) -> list[Charge]:
    cells = {"provider": image.provider, "model": image.model, "purpose": "tool", "origin": "call"}
    return [Charge(_from_provider(image.usage), cells)] if image.usage else []


def _quoted(file: str | None, reply: Message) -> Charge:
    fields = ("provider", "model", "api", "stop_reason", "response_id")
    cells = {name: getattr(reply, name) for name in fields}
    cells |= {"quoted_stamp": reply.timestamp, "duration": reply.duration_ms or reply.duration}
    cells |= {"origin": "quote", "child_file": file, "purpose": "subagent"}
    return Charge(reply.usage or Usage(), cells)


def _from_provider(stated: ProviderUsage) -> Usage:
    """Converts usage from a provider's own shape to the agents'.

    A provider's input includes the cache, which the total then shows.
    """
    inputs = stated.input_tokens or stated.responses_input or stated.gemini_input or 0
    outputs = stated.output_tokens or stated.responses_output or stated.gemini_output or 0
    total = stated.gemini_total or inputs + outputs
    return Usage(inputs, outputs, stated.cached_input_tokens, total_tokens=total)
