"""Secrets go, and code stays."""

import json
import random
import re
import string
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replay.privacy.gate import Gate
from replay.privacy.patterns import PLACES, SHAPES, compiled
from tests.support.machine import CASES

VALUE = "Zq7hunter2Xv9Lm4Pw"
SECRETS = [
    f"sk-ant-{VALUE}",
    f"Authorization: Bearer {VALUE}",
    f"Authorization: Basic {VALUE}==",
    f"api_key={VALUE}",
    f"API-KEY: {VALUE}",
    f'{{"api_key": "{VALUE}"}}',
    f"{{'password': 'two words {VALUE}'}}",
    f"export DB_PASSWORD={VALUE}",
    f"client_secret = {VALUE}",
    f"password: str = '{VALUE}'",
    f"headers['X-Auth-Token'] = '{VALUE}'",
    f"aws_secret_access_key = {VALUE}/abc+def",
    f"https://example.test/?access_token={VALUE}&a=1",
    f"postgres://admin:p@{VALUE}@db.example.test/shop",
    f"mysql --password {VALUE}",
    f"curl -u admin:{VALUE} example.test",
    f"password=${VALUE}!",
    f"password={VALUE}(1)",
    f"PASSWORD=a,b;{VALUE}",
    "POSTGRES_PASSWORD=hunter2secret",
    f"aws configure set aws_secret_access_key {VALUE}",
    f"RAILS_MASTER_KEY={VALUE}",
    f"mysql -u root -p{VALUE} shop",
    f"docker login -u me -p {VALUE}",
    f"define('DB_PASSWORD', '{VALUE}');",
    f"CREATE USER a WITH PASSWORD '{VALUE}';",
    f"ENV API_TOKEN {VALUE}",
    f"machine example.test login me password {VALUE}",
    f"Cookie: sessionid={VALUE}; csrf={VALUE}",
    f"postgres://app:p@ss/{VALUE}@db:5432/shop",
    f"hf_{VALUE}{VALUE}",
    "PASSWORD=Summer(hunter2)!",
    f"API_KEY_PROD={VALUE}",
    f'GITHUB_TOKEN_2="{VALUE}"',
    f"Server=db;Pwd={VALUE};",
    f"postgres://admin:ab/{VALUE}@db/shop",
    f'{{"password":\n  "{VALUE}"}}',
    f'{{"name":"DB_PASSWORD","value":"{VALUE}"}}',
    f"- name: DB_PASSWORD\n  value: {VALUE}",
    f"<password>{VALUE}</password>",
    f"token = wrap(sk-{VALUE})",
    f"-----BEGIN OPENSSH PRIVATE KEY-----\n{VALUE}\n-----END OPENSSH PRIVATE KEY-----",
    f"-----BEGIN PRIVATE KEY-----\n{VALUE}",
    f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{VALUE}",
    "AKIA" + "HUNTER2HUNTER2AB",
    f"ghp_{VALUE}{VALUE}",
    f"github_pat_{VALUE}_{VALUE}",
    f"xoxb-123-{VALUE}",
    f"AIza{VALUE}{VALUE}",
]


@pytest.mark.parametrize("text", SECRETS)
def test_a_secret_is_redacted_however_it_is_quoted(text):
    gate, text = Gate(), f"before\n{text}\nafter"
    for _ in range(3):
        assert "hunter2" not in gate(text).lower() and "before" in gate(text)
        assert gate(gate(text)) == gate(text)
        text = json.dumps({"command": text})


@pytest.mark.parametrize(
    "code",
    [
        "token = get_token(user)",
        "const token = await fetch(url);",
        "def login(password: str, token: Optional[str] = None):",
        "connect(password=password, api_key=self.api_key)",
        'api_key = os.environ["API_KEY"]',
        "if token == other: max_tokens = 4096",
        "password: ${DB_PASSWORD}",
        "export TOKEN=$GITHUB_TOKEN",
        "the task-runner-configuration of a disk-usage-monitor",
        "https://example.test:8080/a@b",
        "src/i18n/" + "_" * 24,
        "docker run -u 1000:1000 shop",
        'input("Password: ") + greet("you")',
    ],
)
def test_ordinary_code_stays_readable(code):
    assert Gate()(code) == code


def test_a_secret_across_the_cut_is_redacted_first():
    assert "sk-" not in Gate()("x " * 2043 + f"sk-{VALUE}")


@given(st.text(alphabet="é🙂a \"'\\=:", max_size=30), st.integers(1, 5000))
def test_the_cut_splits_no_character(text, times):
    assert Gate()(text * times) == (text * times)[:4096]


LETTERS = string.ascii_letters + string.digits
ALPHABETS = {
    "hex": "0123456789abcdef",
    "alnum": LETTERS,
    "base64": f"{LETTERS}+/",
    "base64url": f"{LETTERS}-_",
    "symbols": f"{LETTERS}!#%*-_+",
    "upper": string.ascii_uppercase + string.digits,
    "lower": string.ascii_lowercase + string.digits,
}
#: Model-written shapes of what tools print, with `@@` for the secret.
SHAPED = json.loads((CASES / "redaction.json").read_text())


def has_part_of(secret, text):
    return any(secret[at : at + 8] in text for at in range(len(secret) - 7))


def test_nearly_all_random_secrets_are_caught_in_each_shape():
    rng, gate, missed = random.Random(1), Gate(), []
    for shape in SHAPED["secrets"]:
        for quote in (str, json.dumps) * 10:
            secret = str(uuid.UUID(int=rng.getrandbits(128)))
            if alphabet := ALPHABETS.get(shape["alphabet"]):
                secret = "".join(rng.choices(alphabet, k=shape["length"]))
            if has_part_of(
                secret, gate(quote(shape["text"].replace("@@", shape["prefix"] + secret, 1)))
            ):
                missed.append(shape["name"])
    assert len(missed) < len(SHAPED["secrets"]) * 20 / 100
    assert [name for name in set(missed) if missed.count(name) > 3] == []


def test_nearly_all_harmless_lines_stay():
    spoilt = [line for line in SHAPED["harmless"] if Gate()(line) != line]
    assert len(spoilt) <= len(SHAPED["harmless"]) / 50, spoilt


@pytest.mark.parametrize("pattern", SHAPES + PLACES, ids=lambda pattern: pattern.name)
def test_each_pattern_finds_its_own_examples(pattern):
    for example in pattern.examples:
        text = example.replace("@@", VALUE).encode()
        found = compiled(pattern.regex).search(text)
        assert VALUE.encode() in found[found.lastindex] or "@@" not in example
        assert "hunter2" not in Gate()(text.decode())


def test_what_redacting_pulls_into_view_has_been_looked_at():
    block = f"-----BEGIN PRIVATE KEY-----\n{VALUE * 400}\n-----END PRIVATE KEY-----"
    for padding in range(900, 960):
        assert "Zq7" not in Gate()(f"{block} {'x' * padding} ghp_{VALUE}{VALUE} and more")


PIECES = ["password", "token", "KEY", "i18n", "aB3", "_" * 24, "-" * 30, "0f" * 16, VALUE, "value"]


@settings(max_examples=1500)
@given(st.lists(st.sampled_from([*PIECES, *"/\\\"'`=:>(é \n@.+"])).map("".join))
@pytest.mark.slow
def test_any_text_passes_with_nothing_but_marks_put_in(text):
    kept = map(re.escape, Gate()(text).split("[REDACTED]"))
    assert re.fullmatch(".+".join(kept), text, re.DOTALL)


@pytest.mark.parametrize("before", [0, 3000, 20_000])
def test_the_end_of_a_long_text_shows_no_part_of_a_secret(before):
    token = "ghp_" + "aB3dE5fG7h" * 3 + "J9kL1m"
    for after in (*range(1990, 2060, 7), *range(12_230, 12_300, 7)):
        shown = Gate().with_end(f"{'ab ' * before}{token} {'.' * after}")
        assert "kL1m" not in shown
        assert shown.endswith("." * 1990)
