"""What is pulled out of session files and recordings, as they state it, for normalizing.

`lines` has a row for each entry or recorded event, and one for each copy's header. The other tables
add to the rows that have more to say, and name them by `line`, a row number.
"""

from typing import NamedTuple

import polars as pl

from replay.model.columns import FLAG, REAL, ROW, TEXT, WHOLE, Columns, typed
from replay.model.events import SESSION


class Entries(NamedTuple):
    #: The columns of a session event that a header and its file's path give.
    headers: pl.DataFrame
    lines: pl.DataFrame
    #: The user's messages and the model's replies.
    messages: pl.DataFrame
    tool_calls: pl.DataFrame
    tool_starts: pl.DataFrame
    #: Tool results, and the recorder's word that a tool has ended.
    results: pl.DataFrame
    nested_calls: pl.DataFrame
    #: The subagents that a result names.
    children: pl.DataFrame
    #: Usage that is stated anywhere but on a reply.
    charges: pl.DataFrame
    #: Entries about the session, its model, a retry or an exit.
    notes: pl.DataFrame
    #: What the recorder saw beside each event.
    signals: pl.DataFrame


_LINE = {"line": ROW}
_USAGE = typed(WHOLE, "input output cache_read cache_write reasoning") | typed(
    REAL, "cost cost_input cost_output cost_cache_read cost_cache_write"
)
_CALL = _LINE | _USAGE | typed(TEXT, "provider model api")
_TOOL_CALL = _LINE | typed(TEXT, "call_id tool arguments intent") | {"input_size": WHOLE}
SCHEMAS: dict[str, Columns] = {
    "headers": {"copy": WHOLE} | SESSION,
    # `seconds` is the entry's time since the epoch, and `stamp` its message's, in milliseconds.
    "lines": typed(WHOLE, "copy stamp") | typed(TEXT, "type role id") | {"seconds": REAL},
    "messages": _CALL
    | typed(TEXT, "text stop_reason response_model response_id thinking_level")
    # `error` is content. `error_text` is only classed, and never kept.
    | typed(TEXT, "error_kind error_text error")
    | typed(WHOLE, "size ended http_status")
    | typed(REAL, "duration ttft")
    | typed(FLAG, "steering retried"),
    "tool_calls": _TOOL_CALL,
    "tool_starts": _LINE | {"call_id": TEXT, "started": WHOLE},
    "results": _LINE
    | typed(TEXT, "call_id text")
    | typed(FLAG, "failed pruned")
    | {"size": WHOLE, "duration": REAL},
    "nested_calls": _TOOL_CALL | typed(TEXT, "status text") | {"duration": REAL},
    "children": _LINE | {"name": TEXT},
    "charges": _CALL | {"purpose": TEXT},
    "notes": _LINE | typed(TEXT, "provider model target_id") | typed(FLAG, "at_work by_extension"),
    "signals": _LINE
    | {"event": TEXT}
    | typed(WHOLE, "seq time")
    | typed(FLAG, "signal_aborted aborted will_continue"),
}
