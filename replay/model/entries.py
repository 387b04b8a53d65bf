"""What is pulled out of session files and recordings, as they state it, for normalizing.

`lines` has a row for each entry or recorded event, and one for each copy's header. The other tables
add to the rows that have more to say, and name them by `line`, a row number.
"""

from typing import NamedTuple

import polars as pl

from replay.model.columns import FLAG, REAL, ROW, TEXT, WHOLE, Columns, typed
from replay.model.events import SESSION
from replay.model.tokens import COSTS, TOKENS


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
    #: What a result calls its subagents by. A null name still shows that it has some.
    children: pl.DataFrame
    #: Usage that is stated anywhere but on a reply.
    charges: pl.DataFrame
    #: Entries about the session, its model, a retry or an exit.
    notes: pl.DataFrame
    #: What the recorder saw beside each event.
    signals: pl.DataFrame


_LINE = {"line": ROW}
#: What `normalize.timeline` adds to the rows of every table that names a line.
PLACE: Columns = {
    **typed(WHOLE, "copy stamp written"),
    **typed(TEXT, "type role id"),
    # How many steps of its copy come before it, and the lines of the latest step and reply.
    **typed(ROW, "position step reply"),
    "repeated": FLAG,
}
_USAGE = {
    **dict.fromkeys((*TOKENS, "reasoning_tokens", "cache_write_1h_tokens", "stated_total"), WHOLE),
    **typed(WHOLE, "orchestration_input orchestration_cache_read orchestration_output"),
    **dict.fromkeys(COSTS, REAL),
    "cost_from_provider": FLAG,
}
_CALL = (
    _LINE | _USAGE | typed(TEXT, "provider model api stop_reason response_id") | {"duration": REAL}
)
_TOOL_CALL = _LINE | typed(TEXT, "call_id tool arguments intent") | {"input_size": WHOLE}
SCHEMAS: dict[str, Columns] = {
    "headers": {"copy": WHOLE} | SESSION,
    # `seconds` is the entry's time since the epoch, and `stamp` its message's, in milliseconds.
    "lines": typed(WHOLE, "copy stamp") | typed(TEXT, "type role id") | {"seconds": REAL},
    "messages": _CALL
    | typed(TEXT, "text stop_detail response_model thinking_level")
    # `error` is content. `error_text` is only classed, and never kept.
    | typed(TEXT, "error_kind error_text error")
    | typed(WHOLE, "size ended http_status")
    | {"ttft": REAL}
    | typed(FLAG, "steering retried"),
    "tool_calls": _TOOL_CALL,
    "tool_starts": _LINE | {"call_id": TEXT, "started": WHOLE},
    "results": _LINE
    | typed(TEXT, "call_id text")
    | typed(FLAG, "failed pruned")
    | {"size": WHOLE, "duration": REAL},
    "nested_calls": _TOOL_CALL | typed(TEXT, "status text") | {"duration": REAL},
    "children": _LINE | typed(TEXT, "name run agent") | {"is_file": FLAG},
    # The `origin` is a `call`, a `summary` of subagents, one `child`'s part of that, or a `quote`
    # of a child's whole reply.
    "charges": _CALL | typed(TEXT, "origin purpose child_file run") | {"quoted_stamp": WHOLE},
    "notes": _LINE
    | typed(TEXT, "provider model target_id method")
    | typed(FLAG, "at_work by_extension"),
    "signals": _LINE
    | typed(TEXT, "event local_branch")
    | typed(WHOLE, "seq time")
    | typed(FLAG, "signal_aborted aborted will_continue"),
}
