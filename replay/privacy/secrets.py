"""Finds secrets by their kind: a known shape or place, a secret-like name, or a random look.

Every look around a match is of bounded length, so the time stays linear.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from replay.privacy.patterns import PLACES, SHAPES, compiled, compiled_set
from replay.privacy.randomness import is_hex, oddness

Span = tuple[int, int]
#: How far before a value its name may stand, as in a few lines of YAML.
NEARBY = 160

#: In JSON that was quoted more than once.
_DEEP_ESCAPE = re.compile(rb"""\\\\+([nrt"'])?""")
_ESCAPES = (rb"\n", b" \n"), (rb"\r", b"  "), (rb"\t", b" \t"), (b'\\"', b' "'), (b"\\'", b" '")


def in_text(data: bytes) -> list[Span]:
    text = _unescaped(data) if b"\\" in data else data
    found: list[Span] = []
    for number in _every_kind().Match(text) or ():
        if (regex := _REGEXES[number]) == _NAMED:
            found += _named_values(text)
        elif regex == _SUSPECT:
            found += _random_tokens(text)
        elif regex == _LOGGING_IN:
            found += _passwords_nearby(text)
        else:
            hits = _groups(regex, text)
            found += (h for h in hits if number < len(SHAPES) or not _is_stand_in(text[slice(*h)]))
    return found


@cache
def _every_kind() -> Any:
    return compiled_set(_REGEXES)


def of_known_shape(data: bytes) -> list[Span]:
    matching = compiled_set(_SHAPE_REGEXES).Match(data) or ()
    return [span for number in matching for span in _groups(_SHAPE_REGEXES[number], data)]


def _unescaped(data: bytes) -> bytes:
    """Replaces each JSON escape with its character, padded with spaces to the escape's length.

    So what is found is at the same place in the original.
    """
    data = _DEEP_ESCAPE.sub(lambda e: (b"\\" + e[1]).rjust(len(e[0])) if e[1] else e[0], data)
    for escape, meant in _ESCAPES:
        data = data.replace(escape, meant)
    return data


def _groups(regex: str, text: bytes) -> Iterator[Span]:
    for match in compiled(regex).finditer(text):
        start, end = match.span(match.lastindex)
        yield start, start + len(text[start:end].rstrip())


# A value under a secret-like name

_PASSWORD = r"pass(?:word|wd|phrase|code)|(?:\b|_|store|key|require|bind|root|db|user)(?:pass|pwd?)"
_KEY = (
    r"secret|token|credentials?|masterauth|psk"
    r"|(?:api|access|secret|private|account|signing|encryption|master|app|client|auth|license)"
    r"[ _.-]?key"
)
_VARIANT = r"(?:[ _.-]?(?:v?\d+|prod\w*|dev|test|staging|live|old|new|value|string|base|data|id))?"
#: The gaps are bounded, since Python's own engine runs this too.
_GAP, _QUOTE = r"[ \t]{0,40}", r"""[ "']{0,8}"""
_OPERATOR = "|".join(
    [
        # Perhaps with a type before it, or with the value on the next line.
        rf"""{_QUOTE}\]?(?:: &?(?:str|[sS]tring) =|(?: string)?{_GAP}(?::=|=>|[:=])){_GAP}"""
        r"""(?:\n\s{0,40}["']|[|>][-+]?\s{1,40})?""",
        # A name, and then a `value`.
        rf"""{_QUOTE}(?:,|/?>)?\s{{0,40}}["'<]?(?i:value){_QUOTE}[:=>]{_GAP}""",
        # In XML, as a call's argument, after a flag, in a table or in a sentence.
        rf""">|{_QUOTE}["'], {{0,8}}["']|\( {{0,8}}["']|[ \t]{_GAP}(?:is:? )?""",
    ]
)
_NAMED = rf"(?i:(?:{_PASSWORD}|{_KEY}){_VARIANT})(?:{_OPERATOR})\S"
_ASSIGNMENT = re.compile(rf"(?i:(?:({_PASSWORD})|{_KEY}){_VARIANT})({_OPERATOR})".encode())
_VALUE = re.compile(
    rb"""(?:[bru@]?(["'`]))?((?(1)(?:(?!\1)[^\n]){0,2000}|[^\s"'`<]{0,2000}))(\1?)"""
)
_STAND_IN = re.compile(
    rb"""(?x) \[REDACTED | \#?\$[{(] | \$[A-Z_]+\d?$ | \$[a-z_]+$ | %\w+%$ | %\(?\w*\)?s$
    | \#?\{ | < | > | \W+$
    | (?i: (?:x{3,}|none|null|nil|true|false|undefined|pass|pw|user|redacted|unset|required)\W*$
    | your[_ -] | (?:my|the|a|new)?[_-]?(?:password|passwd|secret|token|(?:api[_-]?)?key)\W*$ )
    | .{0,12}(?:\.\.\.|\xe2\x80\xa6|\*\*\*)"""
)
_CODE = re.compile(
    rb"""(?x) [\[(|=>!&*/~] (?![A-Za-z0-9!#%*+_-]{8,}$) | [\w$.:?!&>-]{0,99}[(\[<]
    | [\w$]+(?:(?:\??\.|::|->)[A-Za-z_$#][\w$]*)+[!?]?$ | [\d._-]{1,7}$
    | (?:[A-Z][a-z]+|[ui]|u?int)\d{1,2}(?:[A-Z][a-z]+)*$ | [\d.]+$(?<=\.\d)"""
)
_WORDS = re.compile(rb"[A-Za-z_$][A-Za-z_.:/ -]*(?: [a-z]+[?!])?")
_PATH = re.compile(rb"(?:~|\.{0,2})/[\w.-]+(?:/|$)")
_ABOUT_A_SECRET = re.compile(rb"(?i)pass(?:word|wd)|secret|token|key|credential")
_LETTER_BY_DIGIT = re.compile(rb"\d[A-Za-z]|[A-Za-z]\d|[a-z][A-Z]")
_LINE_ENDS = re.compile(rb"""[ \t]*(?:[\n"'#]|$)""")


def _is_stand_in(value: bytes) -> bool:
    """Whether the value is empty, a variable, a template or a placeholder."""
    return not value or bool(_STAND_IN.match(value))


def _named_values(text: bytes) -> Iterator[Span]:
    at = 0
    while hit := compiled(_NAMED).search(text, at):
        at = hit.start() + 1
        if not (name := _ASSIGNMENT.match(text, hit.start())):
            continue
        operator, at = name[2], name.end()
        value = _VALUE.match(text, at - operator.endswith((b'"', b"'")))
        assert value
        literal = value[2].rstrip() if value[1] else value[2].rstrip(b",;:)]}.")
        span = value.start(2), value.start(2) + len(literal)
        if not _is_stand_in(literal) and _is_secret(
            name, literal, is_quoted=bool(value[1]), end=span[1]
        ):
            at = span[1]
            yield span


def _is_secret(name: re.Match[bytes], value: bytes, *, is_quoted: bool, end: int) -> bool:
    """Whether a value that follows a secret-like name is a secret.

    Plain words count only as a password, or as an environment variable's value. Anything else
    counts unless it looks like code.
    """
    is_password, operator = bool(name[1]), name[2].strip()
    is_variable = operator == b"=" and name[0].isupper() and name[2] == operator
    if len(value) < 4 or value[:1] in b" ,)@" or (_PATH.match(value) and oddness(value) < 0.3):
        return False
    if not (is_quoted or is_variable) and _CODE.match(value) and not _is_random(value[:12], 0.5):
        return False
    if not _WORDS.fullmatch(value) or _is_random(value, 0.4):
        is_phrase = b" " in value and not is_password
        is_prose = operator in (b"", b"is") and not _LETTER_BY_DIGIT.search(value)
        return not (is_phrase or is_prose) and (is_password or is_variable or len(value) >= 8)
    return is_variable or (
        is_password and _is_plain_password(name.string, operator, value, quoted=is_quoted, end=end)
    )


def _is_plain_password(
    text: bytes, operator: bytes, words: bytes, *, quoted: bool, end: int
) -> bool:
    """Whether plain words after a password's name are its value, and not a type or a label.

    They are in `password = "hunter"`, and in YAML's `password: hunter`.
    """
    if _ABOUT_A_SECRET.search(words) or not operator.endswith((b":", b"=", b">", b'"', b"'")):
        return False
    ends_line = _LINE_ENDS.match(text, end) and not re.match(rb"[A-Z]|str|bool|any|bytes", words)
    return quoted or bool(operator.endswith(b":") and ends_line)


# A token that looks random

#: Nearly every random string has one of these, and few words do.
_SUSPECT = r"[A-Za-z]\d+[A-Za-z]|\d[A-Za-z]+\d|[a-z][A-Z][a-z]?[A-Z0-9]|[A-Z]{2}[a-z]{1,2}[A-Z0-9]"
_TOKEN = re.compile(rb"[A-Za-z0-9+/_~-]{12,}={0,2}")
_SUSPECT_IN = re.compile(_SUSPECT.encode())
_UUID = re.compile(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}$", re.IGNORECASE)
_PREFIXED_HEX = re.compile(
    rb"(?:[A-Za-z0-9]{1,12}[_-]){0,3}?[A-Z]{0,4}([0-9a-f]{16,}|[0-9A-F]{16,})"
)
_CUE = re.compile(
    rb"pass(?:word|wd|phrase)|secret|token(?!s|iz)|credential|key(?!word|board|frame)|auth(?!or\b)"
    rb"|salt|pepper|hmac|cookie|licen[sc]e|\bp(?:wd|sk|at)\b|_p(?:wd|ass|at|sk)\b|sess(?:ion)?_?id="
    rb"|sessid|unseal|seed|webhook|_headers|[to]otp|csrf|xsrf|sign|login"
)
#: What stands right before a random string that is no secret, or begins one.
_LABEL = re.compile(
    rb"(?:sha\d*|md5|h1|hash|digest|checksum|integrity|commit|rev(?:ision)?|etag|fingerprint|index"
    rb"|nonce|boundary|(?<!access.key.)(?<!secret.)(?<!sess)(?<!session)(?<!session.)ids?|uid|sid"
    rb"|trace\w*|request|ssh-\w+|nistp\d+|base64|pub(?:lic|lishable)?[ _-]?key|/nix/store|cursor)"
    rb"""[\s"':=,/#-]{1,5}$"""
)
_ID = re.compile(
    rb"/?nix/store|sha\d+-|pk_|(?:toolu|call|msg|resp|rs|fc|req|run|chatcmpl|gen|cus|pi|ch|sub|evt"
    rb"|price|prod|user|org|file|asst|thread|acct|in|dpl|prj)[_-]|AAAA[BCE]|iVBOR|/9j/|_ZN"
)


def _is_random(token: bytes, least: float) -> bool:
    return len(token) >= 8 and oddness(token) >= least


def _random_tokens(text: bytes) -> Iterator[Span]:
    for match in _TOKEN.finditer(text):
        token, start = match[0], match.start()
        if not _SUSPECT_IN.search(token) or _ID.match(token):
            continue
        before = text[max(start - NEARBY, 0) : start].lower()
        if _LABEL.search(before[-24:]):
            continue
        is_named = bool(_CUE.search(before.rpartition(b"\n")[2][-60:]))
        is_near = is_named or bool(_CUE.search(before) and re.search(rb"""[\n:=>|"'] *$""", before))
        is_path = token.startswith(b"/") and token.count(b"/") > 1 and len(token) < 40
        if not is_path and _is_random_token(
            token, is_named=is_named, is_near=is_near, is_alone=before.endswith(b"\n")
        ):
            yield match.span()
        elif b"/" in token:  # a path, perhaps with a secret for one of its parts
            for part in re.finditer(rb"[^/]{24,}", token):
                if _is_random_token(part[0]):
                    yield start + part.start(), start + part.end()


def _is_random_token(
    token: bytes, *, is_named: bool = False, is_near: bool = False, is_alone: bool = False
) -> bool:
    """Whether a token looks random enough to be a secret, given the cues before it.

    Hashes and UUIDs are everywhere, so one counts only with a secret-like name or a prefix.
    """
    if _UUID.search(token):
        return (is_named or (is_near and is_alone)) and b"/" not in token
    if (hexed := _PREFIXED_HEX.fullmatch(token)) and is_hex(hexed[1]):
        has_prefix = b"_" in token and len(hexed[1]) >= 32
        return is_named or has_prefix or (is_near and len(token) >= 24)
    runs = re.findall(rb"[A-Za-z0-9]+", token)
    if sum(len(run) for run in runs if is_hex(run) or run.isdigit()) > len(token) / 2:
        return is_named and len(token) >= 32 and b"/" not in token
    longest = max(runs, key=len, default=b"")
    if is_near or token.endswith(b"="):
        return len(longest) >= 9 and (_is_random(token, 0.36) or _is_random(longest, 0.45))
    return (
        len(token) >= 20
        and len(longest) >= 12
        and (_is_random(token, 0.42) or (len(longest) >= 20 and _is_random(longest, 0.42)))
    )


# A made-up password, a little after a word that asks for one

_LOGGING_IN = r"(?i:pass(?:word|wd|phrase)|secret|securestring|connect(?:ion)?\(|add_?user|login)"
_MADE_UP = re.compile(rb"""(?<=[\s"'`|=:])[\w!#%*+@$^&?-]{10,64}(?=[\s"'`|,;]|$)""")


def _passwords_nearby(text: bytes) -> Iterator[Span]:
    looked_until = 0
    for cue in compiled(_LOGGING_IN).finditer(text):
        at = max(cue.end(), looked_until - 65)
        looked_until = cue.end() + NEARBY
        for word in _MADE_UP.finditer(text, at, looked_until + 65):
            is_mixed = word[0] not in (word[0].lower(), word[0].upper())
            if word.start() < looked_until and is_mixed and _is_random(word[0], 0.4):
                before = text[max(word.start() - 24, 0) : word.start()].lower()
                if not (_LABEL.search(before) or _ID.match(word[0]) or _is_stand_in(word[0])):
                    yield word.span()


_SHAPE_REGEXES = tuple(pattern.regex for pattern in SHAPES)
_REGEXES = (*_SHAPE_REGEXES, *(pattern.regex for pattern in PLACES), _NAMED, _SUSPECT, _LOGGING_IN)
