import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from replay.agents import AGENTS
from replay.model.spans import KINDS
from replay.otlp.attributes import attributes_of
from replay.privacy import Gate
from tests.support.machine import ROOT, SCENARIOS
from tests.support.markers import EXPORTED, SECRET, everything_in, markers, planted, readable
from tests.support.sessions import START, Session


@pytest.fixture
def marked(machine):
    for file in SCENARIOS.glob("*/*/sessions/**/*.jsonl"):
        lines = (line for line in file.read_bytes().split(b"\n") if line.endswith(b"}"))
        copy = machine.sessions / file.relative_to(SCENARIOS)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text("\n".join(json.dumps(planted(json.loads(line))) for line in lines))


def what_left(machine, *args, **env):
    machine.backend.posts.clear()
    machine.upload("--resend", *args, **env)
    machine.run("export", "--settle", "0", "-o", "out.zip", *args, **env)
    sent = b"".join(post["body"] for post in machine.backend.posts)
    return sent + readable((machine.home / "out.zip").read_bytes())


def test_no_content_leaves_or_is_kept_by_default(machine, marked):
    left = what_left(machine, FI_CAPTURE_CONTENT="1")  # which covers recordings alone
    assert markers(left + everything_in(machine.data)) == set()
    assert b"/home/dev" not in left and str(machine.home).encode() not in left


def test_content_leaves_on_request_without_its_secrets_and_stops_again(machine, marked):
    what_left(machine)
    left = what_left(machine, "--with-content")
    assert {"text", "arguments", "errorMessage", "intent", "name"} <= markers(left) <= EXPORTED
    assert SECRET.encode() not in left + everything_in(machine.data)
    assert markers(what_left(machine)) == set()


def test_a_bundles_content_takes_the_uploaders_word_too(machine, new_machine):
    Session().user("MARK_text internal-42").reply().write(machine.sessions)
    machine.run("export", "--with-content", "-o", file := machine.home / "out.zip")
    outside = new_machine()
    assert markers(what_left(outside, file, FI_CAPTURE_CONTENT="1")) == set()
    outside.configure(r"redact = ['internal-\d+']")
    assert b"MARK_text [REDACTED]" in what_left(outside, file, "--with-content")


def test_the_users_own_keys_are_redacted(machine, backend):
    Session().user(f"it is {backend.keys[1]}!").reply().write(machine.sessions)
    assert b"it is [REDACTED]!" in what_left(machine, "--with-content")
    assert backend.keys[1].encode() not in everything_in(machine.data)
    assert backend.keys[1].encode() not in pickle.dumps(Gate(keys=backend.keys))


def test_cut_json_is_labelled_plain_text(machine, backend):
    session = Session().user().reply(1, ["write", "read"])
    session.entries[-1]["message"]["content"][1]["arguments"] = {"content": "🙂" * 5000}
    session.write(machine.sessions)
    machine.upload("--with-content")
    tools = {s["name"]: s["attributes"] for s in backend.spans}
    cut, whole = tools["execute_tool write"], tools["execute_tool read"]
    assert (len(cut["input.value"]), cut["input.mime_type"]) == (4096, "text/plain")
    assert (whole["input.value"], whole["input.mime_type"]) == ('{"n":1}', "application/json")


def test_excluded_projects_stay_home(machine, backend):
    cwds = ["/work/secret", "/work/secret/api", "/work/secretary", "/x/client-a/app"]
    for number, cwd in enumerate(cwds):
        session = Session(number + 1, START + number, cwd).user().reply(10**number)
        path = session.write(machine.sessions)
    Session(9, START + 9, "/tmp/worktree").user().reply(10**5).write(
        path.with_suffix(""), "Sub.jsonl"
    )
    machine.configure('exclude = ["/work/secret/*", "*/client-*"]')
    assert (machine.upload()["excluded_sessions"], backend.tokens) == (4, 100)
    machine.run("export", "-o", "out.zip")
    assert machine.total("out.zip")["total_tokens"] == 100
    assert machine.total()["sessions"] == 5


@pytest.mark.parametrize(
    "text", ['exlcude = ["/a"]', 'exclude = "/a"', 'exclude = ["a"]', "exclude = ["]
)
def test_a_faulty_config_file_stops_everything(machine, text):
    machine.configure(text)
    assert "config.toml" in machine.run("upload", code=2).stderr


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


def test_the_manual_lists_every_exported_field():
    manual = (ROOT / "docs/privacy.md").read_text()
    exported = {key for agent in AGENTS for kind in KINDS for key in attributes_of(agent, kind)}
    assert {key for key in exported if f"`{key}`" not in manual} == set()


def test_a_session_is_excluded_by_any_folder_it_was_in(machine, backend):
    Session(cwd="/work/secret").prompt().write(machine.sessions)
    Session(cwd="/work/open").prompt().prompt().write(machine.sessions, "imported.jsonl")
    Session(5, START + 5, "/work/secret").prompt(7).fork(6).prompt(30).write(machine.sessions)
    [fork] = machine.sessions.glob("*6.jsonl")
    fork.write_text(fork.read_text().replace("/work/secret", "/work/open"))
    machine.configure('exclude = ["/work/secret"]')
    machine.upload()
    assert backend.tokens == 60
