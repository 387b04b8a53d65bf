"""The keys and fields of a report. A label may have any other name."""

import re

PERIODS = ("day", "week", "month")
SESSION_KEYS = ("session", "project", "repo", "agent", "user")
CALL_KEYS = ("branch", "model", "provider", "tool", "purpose")
KEYS = (*PERIODS, *SESSION_KEYS, *CALL_KEYS)
COUNTS = (
    "prompts",
    "model_calls",
    "side_calls",
    "tool_calls",
    "tool_errors",
    "provider_errors",
    "aborts",
    "failed_prompts",
    "unmetered_calls",
)
RESERVED = {
    *(*KEYS, *COUNTS, "trace_id", "sessions", "total_tokens", "cost", "unpriced_tokens"),
    *("last_activity", "estimated_cost", "estimated_tokens", "errors", "calls", "input"),
    *(
        "cost_per_prompt",
        "id",
        "title",
        "match",
        "traces",
        "subagents",
        "parent",
        "tokens",
        "waste",
    ),
    *("uncached_input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens"),
}
#: What a label's name may be. The name becomes part of an attribute's key.
LABEL_NAME = r"\w{1,64}"
MAX_LABEL = 256
MAX_LABELS = 64


def label_name(text: str) -> str:
    """Normalizes text to a label's name: `Cost Centre` becomes `cost_centre`."""
    return re.sub(r"\W+", "_", text.casefold()).strip("_")
