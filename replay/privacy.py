"""The one gate for content: it redacts secrets, then cuts."""

import hashlib
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import re2

from replay.errors import UsageError

MAX_CHARACTERS = 4096
REDACTED = b"[REDACTED]"

# RE2 syntax throughout, so matching takes linear time, with the user's patterns too.
# `\b` alone would miss a secret that follows an escape such as `\n` in JSON text.
_START = r"(?:\b|\\[nrt])"
_NAME = (
    r"(?i:pass(?:word|wd|phrase)|[_.-]pass|[_.-]pwd|secret|token|credentials?"
    r"|(?:api|access|secret|private|account|signing|encryption)[_-]?key(?:[_-]?(?:id|base))?)"
)
_ASSIGN = r"""(?:\\*["'])?\]?(?:[ \t]*:[ \t]*(?:str|string)[ \t]*=|[ \t]*(?::=|=>|[:=]))[ \t]*"""
#: Each pattern has one group: the secret.
_SECRETS = (
    r"(-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?s:.*?)(?:-----END [A-Z ]*-----|$))",
    _START + r"(sk-[\w-]{12,}|[sr]k_(?:live|test)_\w{12,})",
    r"((?:AKIA|ASIA)[A-Z0-9]{16})",
    r"(gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|glpat-[\w-]{20,})",
    r"(xox[abeprs]-[\w-]{10,}|xapp-\d-[\w-]{10,})",
    r"hooks\.slack\.com/services/([\w/]{10,})",
    r"(AIza[\w-]{30,}|ya29\.[\w.-]{20,}|GOCSPX-[\w-]{20,})",
    r"(eyJ[\w-]{6,}\.[\w-]{6,}\.[\w-]*)",
    r"(?i:bearer)[ \t]+([\w.~+/=-]{12,})",
    r"""(?i:authorization)[\\"']*[:=][ \t\\"']*(?i:basic|token)[ \t]+([\w.~+/=-]{6,})""",
    r"""://[^\s/:@"'\\]*:([^\s/"\\]+)@""",
    r"://([\w-]{20,})@",
    _NAME + _ASSIGN + r'"((?:[^"\\\n]|\\.)+)"',
    _NAME + _ASSIGN + r'\\+"((?:[^"\\\n]|\\+[^"\\\n])+)',
    _NAME + _ASSIGN + r"""["'`]([^'`\n"]+)""",
    r"--[\w-]*" + _NAME + r"""[ \t]+(?:\\*["'])?([^\s"'\\$<-][^\s"'\\]{5,})""",
)
_ANY_SECRET = "|".join(_SECRETS)
#: An unquoted value may be code, which its operator helps to tell.
_BARE = _NAME + f"({_ASSIGN})" + r"""([^\s"'`\\=>,;)\]}][^\s"'`\\,;)\]}]*)"""
_ANY = f"{_ANY_SECRET}|{_BARE}"
_CODE = re.compile(
    rb"""(?x) [$<{\[(&*!|].* | [A-Za-z_][\w.:?]*[(\[<].* | \d{1,5}
    | (?:self|this|os|process|config|settings|args|opts|options|req|request|env|ctx)\.[\w.?!]+
    | (?i:none|null|nil|true|false|undefined|str|string|int|bool|boolean|number|bytes|any|await|new)
    | [A-Za-z_]*(?i:password|secret|token|key)"""
)
_IDENTIFIER = re.compile(rb"[A-Za-z_][A-Za-z_.]*")


class Gate:
    """Safe to send to a worker: it knows the user's keys by their first letters and a hash."""

    def __init__(self, patterns: Sequence[str] = (), keys: Sequence[str] = ()) -> None:
        self.patterns = tuple(patterns)
        self._keys = [
            (key[:3], len(key), hashlib.sha256(key).digest())
            for key in map(str.encode, keys)
            if len(key) >= 8
        ]
        for pattern in self.patterns:
            _compiled(pattern)

    def __call__(self, text: str) -> str:
        data = self._without_keys(text.encode(errors="replace"))
        for pattern in self.patterns:
            data = _compiled(pattern).sub(lambda hit: REDACTED if hit.group() else b"", data)
        if _compiled(_ANY).search(data):
            # Shapes go first: judged as code, `token = wrap(sk-...)` would keep its literal.
            data = _compiled(_ANY_SECRET).sub(_redact_group, data)
            data = _compiled(_BARE).sub(_redact_unless_code, data)
        return data[: 4 * MAX_CHARACTERS].decode(errors="ignore")[:MAX_CHARACTERS]

    def _without_keys(self, data: bytes) -> bytes:
        for prefix, length, digest in self._keys:
            at = -1
            while (at := data.find(prefix, at + 1)) >= 0:
                if hashlib.sha256(found := data[at : at + length]).digest() == digest:
                    data = data.replace(found, REDACTED)
                    break
        return data


def _redact_group(match: Any) -> bytes:
    whole: bytes = match.group()
    start, end = (offset - match.start() for offset in match.span(match.lastindex))
    return whole[:start] + REDACTED + whole[end:]


def _redact_unless_code(match: Any) -> bytes:
    operator, value = match.groups()
    spaced = b" =" in operator or b":=" in operator  # as in code, not a variable file or a URL
    if _CODE.fullmatch(value) or (spaced and _IDENTIFIER.fullmatch(value)):
        return bytes(match.group())
    return _redact_group(match)


@cache
def _compiled(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error:
        raise UsageError(f"redact: {pattern!r} is not a regular expression in RE2 syntax") from None
