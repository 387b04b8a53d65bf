"""Secrets that are known by their shape, or by their place in a known format.

Each regex has one group, the secret. All are RE2, so matching takes linear time. They see text
whose JSON escapes have been undone, with spaces where the backslashes were.
"""

from functools import cache
from typing import Any, NamedTuple

import re2


class Pattern(NamedTuple):
    name: str
    regex: str
    #: Texts that must match, with `@@` where a secret's own characters go. The tests check them.
    examples: tuple[str, ...]


def _pattern(name: str, regex: str, *examples: str) -> Pattern:
    return Pattern(name, regex, examples)


#: Secrets known by their shape. They are redacted wherever they stand, also in a name.
SHAPES = (
    _pattern(
        "private key",
        r"(-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----\s+(?:[\w+/=]{16}|[\w-]+: )"
        r"(?s:.*?)(?:-----END [A-Z0-9 ]*-----|$))",
        "-----BEGIN OPENSSH PRIVATE KEY-----\n@@\n-----END OPENSSH PRIVATE KEY-----",
        "-----BEGIN PRIVATE KEY-----\n@@",
    ),
    _pattern(
        "key of a model's provider or Stripe",
        r"\b(sk-[\w-]{12,}|[sr]k_(?:live|test)_\w{12,}|(?:xai|pplx|nvapi)-[\w-]{32,})",
        *("sk-ant-@@", "sk_live_@@", "xai-@@@@"),
    ),
    _pattern(
        "token of a registry or service",
        r"\b((?:hf|gsk|npm|whsec)_[A-Za-z0-9]{24,}|pypi-[\w-]{40,}|(?:SG|hv[sbr])\.[\w.-]{24,})",
        *("hf_@@@@", "hvs.@@@@"),
    ),
    _pattern("AWS key id", r"((?:AKIA|ASIA)[A-Z0-9]{16})", "AKIA0123456789ABCDEF"),
    _pattern(
        "GitHub or GitLab token",
        r"(gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|gl(?:pat|rt|dt|ptt)-[\w-]{18,})",
        *("ghp_@@@@", "glpat-@@"),
    ),
    _pattern("Slack token", r"(xox[abeprs]-[\w-]{10,}|xapp-\d-[\w-]{10,})", "xoxb-123-@@"),
    _pattern("Google key", r"(AIza[\w-]{30,}|ya29\.[\w.-]{20,}|GOCSPX-[\w-]{18,})", "AIza@@@@"),
    _pattern("JSON web token", r"(eyJ[\w-]{6,}\.[\w-]{6,}\.[\w-]*)", "eyJhbGciOiJ9.eyJzdWIi.@@"),
    _pattern(
        "password hash",
        r"(\$(?:2[abxy]|[156y]|apr1|argon2\w*|scrypt|pbkdf2[\w-]*)\$[\w./$=,+]{20,})",
        "admin:$apr1$salt$@@",
    ),
)

_WORD = r"""[^\s"'`]"""
_SAME_COMMAND = r"(?: [^\n|;&]{0,200}?)?"
#: Secrets known by their place. A match that is plainly a variable or a placeholder is not one.
PLACES = (
    _pattern(
        "authorization header",
        r"""(?i:authorization)[ "'\]]*[:=,][ \t"']*(?i:basic|bearer|token|bot|key|api-?key|\w{4})"""
        r"[ \t]+([\w.~+/=:-]{8,})",
        *("Authorization: Basic @@==", "'authorization': 'Token @@'"),
    ),
    _pattern("bearer token", r"(?i:bearer)[ \t]+([\w.~+/=-]*\d[\w.~+/=-]{7,})", "Bearer 1@@"),
    _pattern(
        "cookie",
        r"""(?:(?i:\bcookie)[ "']*:[ \t"']*|curl[^\n]{0,200} (?:-b|--cookie)[ "']+)"""
        r"""((?:[\w.-]+=[^\s;"']*; ?)*[\w.-]+=[^\s;"']{10,}(?:; ?[\w.-]+=[^\s;"']*)*)""",
        *("> Cookie: lang=en; sessionid=@@", "Set-Cookie: sid=@@; Path=/", "curl -b 'sid=@@' x"),
    ),
    _pattern("cookie jar", r"(?:TRUE|FALSE)[ \t]+\d+[ \t]+\S+[ \t]+(\S{8,})", "TRUE\t0\tsid\t@@"),
    _pattern(
        "password in a URL",
        r"""://[^\s/:@"']*:([^\s/"]+|\d*[A-Za-z+][\w+=@]*/[\w+=/]*)@""",
        *("postgres://admin:p@x@@@db.example/shop", "redis://:@@@cache", "amqp://a:b/@@@mq"),
    ),
    _pattern("token in a URL", r"://([\w-]{20,})@", "https://@@@@@sentry.example/1"),
    _pattern(
        "secret in a query",
        r"(?i)[?&;](?:sig|[\w-]*signature|code|key|auth|appid|hmac)=([\w%+/=.-]{16,})",
        *("https://a.example/b?sv=1&sig=@@", "/callback?code=@@"),
    ),
    _pattern(
        "webhook",
        r"(?i)(?:hooks?\.[\w.]+|/\w*webhooks?\w*|/hooks?|hc-ping\.com)/(?:[\w@-]{1,16}/)*"
        r"([\w@-]*\d[\w@-]{15,}(?:/[\w@-]+)*|[\w-]{24,})",
        "https://hooks.slack.com/services/T01/B02/1@@",
    ),
    _pattern(
        "password in a DSN",
        r"""(?:\w:([^\s:"']+)@(?:tcp|unix)\(|(?:jdbc:oracle:\w+:|sqlplus +)\w+/(\S+)@)""",
        *("app:@@@tcp(db:3306)/shop", "sqlplus scott/@@@orcl"),
    ),
    _pattern(
        "pgpass",
        r"""(?m)(?:^|["' \t])[\w.*-]+:(?:[1-9]\d{3,4}|\*):[A-Za-z*][\w*-]*:[A-Za-z*][\w.@*-]*:"""
        rf"({_WORD}{{4,}})",
        "db.example:5432:shop:app:@@",
    ),
    _pattern(
        "netrc", r"\blogin\s+\S+\s+password\s+(\S{4,})", "machine a.example login me password @@"
    ),
    _pattern(
        "a client's password flag",
        rf"\b(?:(?:mysql\w*|mariadb\S*|7z){_SAME_COMMAND} -p"
        rf"|(?:sshpass|(?:docker|podman|az|oc|cf|helm registry) login|mongo\w*){_SAME_COMMAND} -p "
        rf"|redis-cli{_SAME_COMMAND} -a |(?:sqlcmd|bcp|(?:un)?zip|mosquitto_\w+){_SAME_COMMAND} -P "
        rf"""|ldap\w+{_SAME_COMMAND} -w |htpasswd -\w*b\w* \S+ \S+ )["']?"""
        rf"([^\s\"'`-]{_WORD}{{3,}})",
        *("mysql -u root -p@@ shop", "docker login -u me -p @@", "redis-cli -h cache -a @@"),
    ),
    _pattern(
        "user and password",
        r"""(?:\s(?:-u|-U|--user|--auth|--proxy-user|--creds)[ ="']+|_AUTH=)[\w.@-]+[:/%]"""
        rf"({_WORD}*[^\s\"'`\d]{_WORD}*)",
        *("curl -u admin:@@ a.example", "NEO4J_AUTH=neo4j/@@"),
    ),
    _pattern(
        "password on standard input",
        r"""(?:echo|printf)(?: -n)? +["']?([^\s"']{6,})[ "']*\| *"""
        r"(?:sudo -S|(?:sudo )?chpasswd"
        r"|[^\n|]{0,100}(?:-stdin|--with-token|secret (?:set|create|put)))",
        "echo @@ | docker login --password-stdin",
    ),
    _pattern(
        "password in SQL",
        r"""(?i)(?:\b(?:with|login|encrypted|user \S+|role \S+) password"""
        r"""|identified (?:with \w+ )?by) +["']([^"'\n]+)["']""",
        *("CREATE USER a WITH PASSWORD '@@';", "ALTER USER a IDENTIFIED BY '@@'"),
    ),
    _pattern(
        "user and password in a call",
        r"""(?i)(?:auth\w*|login|credentials?)[ =]*\( *["'][^"'\n]*["'], *["']([^"'\n]{4,})["']""",
        *("auth=('me', '@@')", 'smtp.login("me", "@@")'),
    ),
)


@cache
def compiled(regex: str) -> Any:
    return re2.compile(regex.encode(), _options())


@cache
def compiled_set(regexes: tuple[str, ...]) -> Any:
    """Compiles the regexes into an RE2 set, which tells in one pass which of them match."""
    found = re2.Set.SearchSet(_options(max_mem=64 << 20))
    for regex in regexes:
        found.Add(regex.encode())
    found.Compile()
    return found


def _options(max_mem: int = 8 << 20) -> Any:
    options = re2.Options()
    options.log_errors, options.max_mem = False, max_mem
    return options
