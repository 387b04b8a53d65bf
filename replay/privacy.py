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
    r"(?i:(?:pass(?:word|wd|phrase)|[_.-]pass|[_.;-]pwd|secret|token|credentials?"
    r"|(?:api|access|secret|private|account|signing|encryption|master|app|openai|client)[_-]?key"
    r"(?:[_-]?(?:id|base|data))?)"
    r"(?:[_-]?(?:v?\d+|prod|production|dev|test|staging|live|old|new|value))?)"
)
_ASSIGN = r"""(?:\\*["'])?\]?(?:[ \t]*:[ \t]*(?:str|string)[ \t]*=|[ \t]*(?::=|=>|[:=]))[ \t]*"""
#: Each pattern has one group: the secret.
_SECRETS = (
    r"(-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?s:.*?)(?:-----END [A-Z ]*-----|$))",
    _START + r"(sk-[\w-]{12,}|[sr]k_(?:live|test)_\w{12,})",
    _START + r"((?:hf|gsk|npm|whsec)_[A-Za-z0-9]{24,}|(?:xai|pypi)-[\w-]{40,}|SG\.[\w.-]{40,})",
    r"((?:AKIA|ASIA)[A-Z0-9]{16})",
    r"(gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|glpat-[\w-]{20,})",
    r"(xox[abeprs]-[\w-]{10,}|xapp-\d-[\w-]{10,})",
    r"hooks\.slack\.com/services/([\w/]{10,})",
    r"(AIza[\w-]{30,}|ya29\.[\w.-]{20,}|GOCSPX-[\w-]{20,})",
    r"(eyJ[\w-]{6,}\.[\w-]{6,}\.[\w-]*)",
    r"(?i:bearer)[ \t]+([\w.~+/=-]{12,})",
    r"""(?i:authorization)[\\"']*[:=][ \t\\"']*(?i:basic|token)[ \t]+([\w.~+/=-]{6,})""",
    r"://[\w.-]+:(\d*[A-Za-z+][\w+=@]*/[\w+=/]*)@",
    r"""://[^\s/:@"'\\]*:([^\s/"\\]+)@""",
    r"://([\w-]{20,})@",
    r"[?&](?:sig|X-Amz-Signature)=([\w%+/=-]{16,})",
    r"""(?i:authorization|cookie|"auth)[\\"']*:[ \t\\"']*([\w.~+/=%-]{24,}(?:; [\w.~+/=%-]+)*)""",
    r"(?:mysql|mysqldump|mariadb)(?: [\w.=-]+){0,6} -p([^\s\"'\\]{4,})",
    r"(?:(?:sshpass|docker login(?: -u \S+)?) -p|redis-cli -a) ([^\s\"'\\$]\S{3,})",
    r"(?:ENV \w*"
    + _NAME
    + r"|aws_secret_access_key|login \S+ password) ([^\s\"'\\=$][^\s\"'\\]{5,})",
    r"(?:(?i:with password|identified by) |define\('\w*" + _NAME + r"', ?)'([^'\n]+)'",
    # A quote that is followed by `)`, `,` or a space closes a string, as in `input("Password: ")`.
    _NAME + _ASSIGN + r'"((?:[^"\\\n), ]|\\.)(?:[^"\\\n]|\\.)*)"',
    _NAME + _ASSIGN + r'\\+"([^"\\\n), ](?:[^"\\\n]|\\+[^"\\\n])*)',
    _NAME + _ASSIGN + r"""["'`]([^'`"\n), ][^'`"\n]*)""",
    r"--[\w-]*" + _NAME + r"""[ \t]+(?:\\*["'])?([^\s"'\\$<-][^\s"'\\]{5,})""",
    r"""\s(?:-u|--user)[ =\\"']+[\w.@-]+:([^\s"'\\]*[^\s"'\\\d][^\s"'\\]*)""",
    _NAME + r">([^<\s][^<\n]{0,200})</",
    _NAME + r"""\\*["']?(?:,|\s|\\+n)+\\*["']?value\\*["']?:[ \\"']*([^\s"'\\]+)""",
    _NAME + r"""\\*":(?:\s|\\+n)+\\*"([^"\\\n]+)""",
)
_ANY_SECRET = "|".join(_SECRETS)
#: An unquoted value may be a secret or code, which takes a closer look.
_ASSIGNMENT = f"({_NAME})({_ASSIGN})"
_ANY = f"{_ANY_SECRET}|{_ASSIGNMENT}"
_VALUE = re.compile(rb"""[^\s"'`\\=>,;)\]}][^\s"'`\\]*""")
_ENDS = rb"""(?=[,;:)\]}]*(?:[\s"'`\\]|$)|[,)])"""
#: No value in itself, wherever it stands.
_REFERENCE = re.compile(
    rb"(?x) \[REDACTED | \$[{(] | <[\w -]{1,40}> | \{\{ | (?:os|process)\.(?:env|getenv) | (?:"
    rb"\$[A-Z_]+\d? | \$[a-z_]+ | [*.]+ | (?i:none|null|nil|true|false|undefined)"
    rb")" + _ENDS
)
_CODE = re.compile(
    rb"(?x) [<{\[(|] | [A-Za-z_.:?&]{1,99}(?:\d{1,3}_?[a-z]*)?[(\[<]"
    rb"| [A-Za-z_]{0,99}(?i:password|secret|token|key)[,;)] | (?:\d{1,5}"
    rb"| (?:self|this|config|settings|args|opts|options|req|request|env|ctx)\.[\w.?!]+"
    rb"| str|string|int|bool|boolean|number|bytes|any"
    rb")" + _ENDS
)
_IDENTIFIER = re.compile(rb"[A-Za-z_]{1,15}(?:[_.][A-Za-z]{1,15}){0,6}" + _ENDS)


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
            data = _without_assigned_values(data)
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


def _without_assigned_values(data: bytes) -> bytes:
    pieces, kept_from = [], 0
    for assignment in _compiled(_ASSIGNMENT).finditer(data):
        at, (name, operator) = assignment.end(), assignment.groups()
        if at < kept_from or _is_code(name, operator, data, at):
            continue
        if value := _VALUE.match(data, at):
            pieces += [data[kept_from:at], REDACTED]
            kept_from = at + len(value[0].rstrip(b",;)]}"))
    return b"".join([*pieces, data[kept_from:]])


def _is_code(name: bytes, operator: bytes, data: bytes, at: int) -> bool:
    if _REFERENCE.match(data, at):
        return True
    if name.isupper() and operator == b"=":  # a variable, whose value may look like anything
        return False
    spaced = b" =" in operator or b":=" in operator
    return bool(_CODE.match(data, at) or (spaced and _IDENTIFIER.match(data, at)))


@cache
def _compiled(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error:
        raise UsageError(f"redact: {pattern!r} is not a regular expression in RE2 syntax") from None
