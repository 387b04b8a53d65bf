"""Maps the spans table to OTLP. Names and types follow Future AGI's live extensions."""

import json
from collections.abc import Iterator, Mapping
from functools import cache

import polars as pl

from replay.agents import AGENTS
from replay.model import spans as table
from replay.model.columns import filled_out

Attributes = dict[str, pl.Expr]
col, lit = pl.col, pl.lit

OK, ERROR, UNSET = 1, 2, 0
INTERNAL, CLIENT = 1, 3
OMITTED = "error details omitted by default"
SPAN_KINDS = {"session": "AGENT", "prompt": "CHAIN", "turn": "CHAIN", "chat": "LLM", "tool": "TOOL"}


def _if(condition: pl.Expr, value: pl.Expr | str | bool = True) -> pl.Expr:
    """`value` where the condition holds, and elsewhere null, which leaves the attribute out."""
    return pl.when(condition).then(value if isinstance(value, pl.Expr) else lit(value))


def _nonzero(value: pl.Expr) -> pl.Expr:
    return _if(value > 0, value)


def _content(direction: str, mime_type: pl.Expr | None = None) -> Attributes:
    text = col(direction)
    mime_type = lit("text/plain") if mime_type is None else mime_type
    return {
        f"{direction}.value": text,
        f"{direction}.mime_type": _if(text.is_not_null(), mime_type),
    }


def _error_type(name: str) -> Attributes:
    return {"error.type": _if(col("failed"), name)}


_is_priced = col("cost") > 0
_is_json = col("input").str.json_path_match("$").is_not_null()
_EVERY_SPAN: Attributes = {
    "session.id": pl.coalesce("top_session_id", "session_id"),
    "gen_ai.conversation.id": pl.coalesce("top_session_id", "session_id"),
    "replay.subagent.session.id": _if(
        col("top_session_id") != col("session_id"), col("session_id")
    ),
    "user.id": col("user"),
    "vcs.repository.name": col("repo"),
    "vcs.ref.head.name": col("branch"),
    "replay.timing": _if(col("estimated"), "estimated"),
}
_BOTH_AGENTS: dict[str, Attributes] = {
    "session": {
        "replay.unmetered.times": col("unmetered_times"),
        **_content("input"),
        **_content("output"),
    },
    "prompt": {**_error_type("ProviderError"), **_content("input"), **_content("output")},
    "turn": {},
    "chat": {
        "gen_ai.operation.name": lit("chat"),
        "gen_ai.request.model": col("model"),
        "gen_ai.provider.name": col("provider"),
        "gen_ai.response.finish_reasons": _if(
            col("stop_reason").is_not_null(), pl.concat_list("stop_reason")
        ),
        "gen_ai.cost.input": _if(_is_priced, col("cost_input")),
        "gen_ai.cost.output": _if(_is_priced, col("cost_output")),
        "gen_ai.cost.cache_read": _if(_is_priced, col("cost_cache_read")),
        "gen_ai.cost.cache_write": _if(_is_priced, col("cost_cache_write")),
        "gen_ai.cost.total": _nonzero(col("cost")),
        "replay.call.purpose": col("purpose"),
        "replay.error.kind": col("error_kind"),
        **_error_type("ProviderError"),
        **_content("output"),
    },
    "tool": {
        "gen_ai.operation.name": lit("execute_tool"),
        "gen_ai.tool.name": col("tool"),
        "gen_ai.tool.call.id": _if(col("call_id") != "", col("call_id")),
        **_error_type("ToolError"),
        # Arguments that the gate has cut are JSON no more.
        **_content("input", _if(_is_json, "application/json").fill_null("text/plain")),
        **_content("output"),
    },
}
_USAGE: Attributes = {
    "gen_ai.usage.input_tokens": table.input_tokens,
    "gen_ai.usage.output_tokens": col("output_tokens"),
    "gen_ai.usage.total_tokens": table.total_tokens,
    "gen_ai.usage.cache_read.input_tokens": col("cache_read_tokens"),
    "gen_ai.usage.cache_creation.input_tokens": col("cache_write_tokens"),
}


def _totals(agent: str) -> Attributes:
    """The attributes of a session's totals.

    They have the agent's own names: a backend would sum a standard usage key a second time.
    """
    return {
        f"{agent}.prompt.count": col("prompt_count"),
        f"{agent}.turn.count": col("turn_count"),
        f"{agent}.llm.count": col("chat_count"),
        f"{agent}.tool.count": col("tool_count"),
        f"{agent}.usage.input_tokens": col("session_input_tokens"),
        f"{agent}.usage.output_tokens": col("session_output_tokens"),
        f"{agent}.usage.cost": _nonzero(col("session_cost")),
    }


def _identity(agent: str) -> Attributes:
    """The attributes that identify the agent, on spans of kind AGENT.

    That is a session's span, or with one trace a prompt, each prompt's.
    """
    return {
        "gen_ai.operation.name": lit("invoke_agent"),
        "gen_ai.agent.name": lit(AGENTS[agent].service),
        "replay.parent.session.id": col("parent_session_id"),
        f"{agent}.mode": col("mode"),
        f"{agent}.cwd": col("workdir"),
    }


_PI: dict[str, Attributes] = {
    "session": {**_totals("pi"), **_error_type("PromptError")},
    "agent": {
        **_identity("pi"),
        "pi.version": col("version"),
        "pi.session.start_reason": col("start_reason"),
        "pi.session.parent": _if(col("forked"), "true"),
        "pi.session.name": col("session_name"),
    },
    "prompt": {
        "pi.prompt.index": col("prompt_index"),
        "pi.prompt.attempts": col("attempts"),
        "pi.prompt.turns": col("turn_count"),
        "pi.prompt.bytes": col("input_bytes"),
        "pi.prompt.aborted": _if(col("aborted")),
        "pi.incomplete": _if(col("incomplete")),
    },
    "turn": {
        **_error_type("TurnError"),
        "pi.turn.index": col("turn_index"),
        "pi.turn.seq": col("turn_seq"),
        "pi.turn.outcome": pl.coalesce(
            _if(col("failed"), "error"), _if(col("aborted"), "aborted"), lit("completed")
        ),
        "pi.prompt.index": col("prompt_index"),
        "pi.incomplete": _if(col("incomplete") | col("aborted")),
    },
    "chat": {
        **{name: _nonzero(count) if "cache" in name else count for name, count in _USAGE.items()},
        "gen_ai.response.model": pl.coalesce("response_model", "model"),
        "gen_ai.response.id": col("response_id"),
        "pi.api": col("api"),
        "pi.usage.reasoning_tokens": col("reasoning_tokens"),
        "pi.usage.cost": _nonzero(col("cost")),
        "pi.thinking_level": col("thinking_level"),
        "pi.llm.tool_calls": _nonzero(col("tool_count")),
        "pi.response.bytes": col("output_bytes"),
        "pi.turn.index": col("turn_index"),
        "pi.incomplete": _if(col("aborted")),
    },
    "tool": {
        "pi.tool.parent_call.id": col("parent_call_id"),
        "pi.tool.input.bytes": col("input_bytes"),
        "pi.tool.output.bytes": col("output_bytes"),
        "pi.incomplete": _if(col("incomplete")),
    },
}


def _of_main_agent(name: str, value: str | int) -> pl.Expr:
    return pl.coalesce(name, pl.when(~col("subagent")).then(lit(value)))


_OMP: dict[str, Attributes] = {
    "session": {**_totals("omp"), "omp.tool.error.count": col("tool_error_count")},
    "agent": {
        **_identity("omp"),
        "omp.agent.kind": pl.coalesce(_if(col("subagent"), "sub"), lit("main")),
        "omp.agent.id": _of_main_agent("agent_id", "Main"),
        "omp.agent.name": _of_main_agent("agent_name", "main"),
        "omp.agent.depth": _of_main_agent("agent_depth", 0),
        "omp.agent.parent_id": col("agent_parent"),
    },
    "prompt": {
        "omp.prompt.index": col("prompt_index"),
        "omp.prompt.bytes": col("first_input_bytes"),
        "omp.stop_reason": col("stop_reason"),
        "omp.incomplete": _if(col("incomplete")),
    },
    "turn": {
        **_error_type("ProviderError"),
        "omp.turn.index": col("turn_index"),
        "omp.turn.tool_count": col("tool_count"),
        "omp.stop_reason": col("stop_reason"),
        "omp.incomplete": _if(col("incomplete")),
    },
    "chat": {
        **_USAGE,
        "gen_ai.response.model": col("model"),
        "omp.usage.reasoning_tokens": col("reasoning_tokens"),
        "omp.api": col("api"),
        "omp.llm.ttft_ms": col("ttft_ms"),
        "omp.error.http_status": col("http_status"),
    },
    "tool": {
        "omp.tool.input.bytes": col("input_bytes"),
        "omp.tool.output.bytes": col("output_bytes"),
        "omp.tool.intent": col("intent"),
        "omp.incomplete": _if(col("incomplete")),
    },
}
_ATTRIBUTES = {"pi": _PI, "omp": _OMP}
_STATUS = {
    "pi": pl.when("failed").then(ERROR).otherwise(OK),
    "omp": pl.when(col("failed") & ~table.is_root)
    .then(ERROR)
    .otherwise(pl.when("incomplete").then(UNSET).otherwise(OK)),
}
_CHAT_KIND = {"pi": INTERNAL, "omp": CLIENT}
_ERROR_TEXT = {("pi", "chat"): "error", ("omp", "chat"): "error", ("omp", "tool"): "output"}

span_name = (
    pl.when(table.is_chat)
    .then(pl.concat_str(lit("chat"), "model", separator=" ", ignore_nulls=True))
    .when(col("kind") == "tool")
    .then(pl.concat_str(lit("execute_tool"), "tool", separator=" ", ignore_nulls=True))
    .otherwise(pl.concat_str("agent", "kind", separator="."))
)


@cache
def attributes_of(agent: str, kind: str, by_prompt: bool = False) -> Attributes:
    is_agent = kind == "session" or (by_prompt and kind == "prompt")
    keys = "fi.span.kind", "gen_ai.span.kind", "openinference.span.kind"
    kinds = dict.fromkeys(keys, lit("AGENT" if is_agent else SPAN_KINDS[kind]))
    identity = _ATTRIBUTES[agent]["agent"] if is_agent else {}
    return kinds | _EVERY_SPAN | identity | _BOTH_AGENTS[kind] | _ATTRIBUTES[agent][kind]


@cache
def _fields_of(agent: str, kind: str) -> Attributes:
    status = _STATUS[agent]
    details = col(_ERROR_TEXT[agent, kind]) if (agent, kind) in _ERROR_TEXT else lit(None)
    return {
        "trace_id": table.sent_in,
        "parent_span_id": pl.when("by_prompt").then("prompt_parent_id").otherwise("parent_span_id"),
        **{name: col(name) for name in ("span_id", "linked_trace_id", "linked_span_id")},
        "name": span_name,
        "kind": lit(_CHAT_KIND[agent] if kind == "chat" else INTERNAL),
        "start": col("start") * 1_000_000,
        "end": col("end") * 1_000_000,
        "status": status,
        "message": _if(status == ERROR, pl.coalesce(details, lit(OMITTED))),
    }


def told(
    spans: pl.DataFrame, of_calls: Mapping[str, pl.Expr]
) -> Iterator[tuple[pl.Series, pl.DataFrame, pl.DataFrame]]:
    """Yields, for each agent and kind, the row numbers, OTLP's span fields and the attributes.

    `of_calls` are the attributes that one backend wants on LLM spans, made of the same columns.
    """
    spans = filled_out(spans, table.VIEW_SCHEMA)
    groups = spans.select("agent", "kind", "by_prompt")
    for (agent, kind, by_prompt), rows in groups.with_row_index().group_by(
        groups.columns, maintain_order=True
    ):
        used = spans[_columns_told(agent, kind, by_prompt)][rows["index"]]
        attributes = {
            **attributes_of(agent, kind, by_prompt),
            **(of_calls if kind == "chat" else {}),
        }
        attributes |= _labels(used["labels"])
        present = [column for column in used.select(**attributes) if column.count()]
        yield rows["index"], used.select(**_fields_of(agent, kind)), pl.DataFrame(present)


def _labels(column: pl.Series) -> Attributes:
    sets = {text: json.loads(text) for text in column.drop_nulls().unique()}
    return {
        f"replay.label.{name}": col("labels").replace_strict(
            {text: labels.get(name) for text, labels in sets.items()}, return_dtype=pl.String
        )
        for name in sorted(set().union(*sets.values()))
    }


@cache
def _columns_told(agent: str, kind: str, by_prompt: bool) -> list[str]:
    values = (attributes_of(agent, kind, by_prompt) | _fields_of(agent, kind)).values()
    return sorted({"labels", *(name for value in values for name in value.meta.root_names())})


def without_untold_text(spans: pl.DataFrame) -> pl.DataFrame:
    """Blanks the text columns that an agent's OTLP spans never use, so that no bundle has more."""
    shown = {a: {n for kind in table.KINDS for n in _columns_told(a, kind, False)} for a in AGENTS}
    return spans.with_columns(
        pl.when(col("agent").is_in([agent for agent in AGENTS if name in shown[agent]])).then(name)
        for name, dtype in table.SCHEMA.items()
        if dtype == pl.String and not all(name in names for names in shown.values())
    )
