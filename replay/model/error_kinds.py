"""The kinds of provider error. Its text is classed by these, so that it need not be kept."""

MAX_ERROR_TEXT = 2000


def _status(codes: str) -> str:
    """A regex for these HTTP status codes, except inside a name like `messages.402.content`."""
    return rf"(^|[^\w.])({codes})([^\w.]|\.( |$)|$)"


#: The first match wins, in any letter case. Both Polars and the recorder's JavaScript run these.
ERROR_KINDS = (
    ("aborted", r"^this operation was aborted\.?$"),
    (
        "context_overflow",
        r"context.?(length|window|size|overflow)|prompt is too long|input is too long"
        r"|maximum (context|prompt)|input token count|request_too_large|^413\b",
    ),
    # A short wait ends these, though some speak of a quota.
    ("rate_limit", r"per.?(min|second)|\b[tr]pm\b|e\.g\. check quota"),
    (
        "quota",
        _status("402") + r"|quota|(usage|key).?limit|billing|payment.?required|\btop.?up\b|余额"
        r"|(\b|_)(credits?|balance)(\b|error)|insufficient.?funds"
        r"|extra usage|spend(ing)?.?(limit|cap)|budget.?(has been )?exceeded|exceeded.?budget"
        r"|(daily|weekly|monthly|hour|plan|session).{0,20}limit|per.?day"
        r"|(hit|reached) your ((free|token|message) )?limit"
        r"|(plan|subscription|package|trial).{0,20}(expired|ended|exhausted)",
    ),
    (
        "content_filter",
        r"content.?(filter|polic|management)|usage polic|\bsafety\b|moderation|flagged|guardrail"
        r"|prohibited.?content|recitation|refusal|inappropriate|reason:? sensitive"
        r"|sensitive (content|words)",
    ),
    ("rate_limit", _status("429") + r"|rate.?limit|too many requests|resource.?exhausted"),
    ("overload", _status("503|529") + r"|overload|unavailable|capacity"),
    (
        "auth",
        _status("40[13]")
        + r"|unauthori[sz]ed|authenticat|forbidden|api.?key|permission.?(denied|error)",
    ),
    (
        "network",
        _status("408|502|504") + r"|network|connection|socket|timed? ?out|fetch failed|terminated"
        r"|econn|enotfound|eai_again|stream ended",
    ),
    (
        "invalid_request",
        _status("400|404|422") + r"|invalid.?(request|argument|param)|bad.?request|not.?found"
        r"|unsupported|not supported|does not exist|validation.?(error|exception)",
    ),
)
