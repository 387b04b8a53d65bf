"""The kinds of provider error. Its text is classed by these, so that it need not be kept."""

MAX_ERROR_TEXT = 2000
#: The first match wins. The recorder gets this table too, so patterns must also be JavaScript.
ERROR_KINDS = {
    "aborted": r"^this operation was aborted\.?$",
    "context_overflow": r"context.?(length|window|size|overflow)|prompt is too long"
    r"|input is too long|maximum (context|prompt)|input token count|request_too_large|^413\b",
    "rate_limit": r"\b429\b|rate.?limit|too many requests|quota|usage limit|resource.?exhausted",
    "overload": r"\b(503|529)\b|overload|unavailable|capacity",
    "auth": r"\b40[13]\b|unauthori[sz]ed|authenticat|forbidden|api.?key|permission.?(denied|error)",
    "network": r"\b(408|502|504)\b|network|connection|socket|timed? ?out|fetch failed|terminated"
    r"|econn|enotfound|eai_again|stream ended",
}
