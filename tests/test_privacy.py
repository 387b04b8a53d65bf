import json
import pickle
import random
from functools import reduce
from operator import getitem

import pytest

from replay.agents import AGENTS
from replay.model.spans import KINDS
from replay.otlp.attributes import attributes_of
from replay.privacy.gate import Gate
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


@pytest.mark.slow
def test_content_leaves_on_request_without_its_secrets_and_stops_again(machine, marked):
    what_left(machine)
    left = what_left(machine, "--with-content")
    assert {"text", "arguments", "errorMessage", "intent", "name"} <= markers(left) <= EXPORTED
    assert SECRET.encode() not in left + everything_in(machine.data)
    assert markers(what_left(machine)) == set()


@pytest.mark.slow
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


def test_keys_that_were_set_after_content_was_stored_are_redacted(machine, backend):
    Session().user(f"it is {backend.keys[1]}!").reply().write(machine.sessions)
    machine.run("export", "--with-content", "-o", "early.zip", FI_SECRET_KEY=None)
    assert backend.keys[1].encode() in everything_in(machine.data)
    assert b"it is [REDACTED]!" in what_left(machine, "--with-content")


def test_content_that_todays_patterns_have_not_seen_stays_home(machine):
    file = Session().user("MARK_text internal-42").reply().write(machine.sessions)
    assert b"internal-42" in what_left(machine, "--with-content")
    machine.configure(r"redact = ['internal-\d+']")
    Session(2).user("MARK_other").reply().write(machine.sessions, file.name)
    left = what_left(machine, "--with-content")
    assert b"MARK_other" in left and b"internal-42" not in left


def test_asking_for_the_fields_sends_nothing(machine, backend):
    Session().user("MARK_text").reply().write(machine.sessions)
    result = machine.send(list_fields=True, with_content=True)
    assert result.dry_run and "input.value" in {field.key for field in result.fields}
    assert backend.posts == []


def test_cut_json_is_labelled_plain_text(machine, backend):
    session = Session().user().reply(1, ["write", "read"])
    session.entries[-1]["message"]["content"][1]["arguments"] = {"content": "🙂" * 5000}
    session.write(machine.sessions)
    machine.upload("--with-content")
    tools = {s["name"]: s["attributes"] for s in backend.spans}
    cut, whole = tools["execute_tool write"], tools["execute_tool read"]
    assert (len(cut["input.value"]), cut["input.mime_type"]) == (4096, "text/plain")
    assert (whole["input.value"], whole["input.mime_type"]) == ('{"n":1}', "application/json")


@pytest.mark.parametrize(
    "text", ['exlcude = ["/a"]', 'exclude = "/a"', 'exclude = ["a"]', "exclude = ["]
)
def test_a_faulty_config_file_stops_everything(machine, text):
    machine.configure(text)
    assert "config.toml" in machine.run("upload", code=2).stderr


def test_the_manual_lists_every_exported_field():
    manual = (ROOT / "docs/privacy.md").read_text()
    exported = {key for agent in AGENTS for kind in KINDS for key in attributes_of(agent, kind)}
    assert {key for key in exported if f"`{key}`" not in manual} == set()


def strings_in(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from strings_in(item, (*path, key))
    elif isinstance(value, str):
        yield path


FREE_TEXTS = [
    "MARK_free text",
    "/home/MARK_path/with space",
    'bash command="MARK_command"</arg>',
    "MARK_line\nbreak",
    "MARK_long" + "x" * 2000,
    "sk-MARK_key0123456789",
    "C:\\MARK_path\\a b",
]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_marker_in_any_text_field_stays_home_unless_it_is_a_name(machine, seed):
    """Ids and names too. Only what says how a line is to be read is left alone."""
    rng = random.Random(seed)
    for file in sorted(SCENARIOS.glob("*/*/sessions/**/*.jsonl")):
        lines = [json.loads(line) for line in file.read_bytes().split(b"\n") if line.endswith(b"}")]
        changed = {}
        for *way, key in strings_in(lines):
            holder = reduce(getitem, way, lines)
            if key not in ("type", "role", "timestamp") and (seed or rng.random() < 0.5):
                same = changed.setdefault(holder[key], f"{rng.choice(FREE_TEXTS)}{len(changed)}")
                holder[key] = same
        copy = machine.sessions / file.relative_to(SCENARIOS)
        copy = copy.with_name(f"MARK_file {copy.name}") if seed == 2 else copy
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text("\n".join(map(json.dumps, lines)))
    left = what_left(machine)
    machine.run("export", "--settle", "0", "--format", "otlp-json", "-o", "out.jsonl")
    assert markers(left + (machine.home / "out.jsonl").read_bytes()) == set()
    assert machine.backend.tokens == machine.total()["total_tokens"] > 0


MODELS = {
    "/home/dev/my models/small.gguf": "small.gguf",
    "C:\\Users\\dev\\small.gguf": "small.gguf",
    "~/models/llama-8b/": "llama-8b",
    "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/a1b2c3": "a1b2c3",
    "projects/contoso/locations/us/endpoints/42": "42",
    "accounts/fireworks/models/qwen3": "accounts/fireworks/models/qwen3",
    "@cf/meta/llama-3.1:free": "@cf/meta/llama-3.1:free",
    "claude-sonnet-4-5@20250929[1m]": "claude-sonnet-4-5@20250929[1m]",
    "contoso-tuned": "[REDACTED]-tuned",
    "say this to the model": "invalid_model_name",
}


def test_models_leave_by_their_names_alone_and_stay_whole_in_reports(machine, backend):
    session = Session()
    for model in MODELS:
        session.user().reply(model=model)
    session.write(machine.sessions)
    machine.configure('redact = ["contoso"]')
    machine.run("export", "--settle", "0", "-o", "out.zip")
    machine.upload("out.zip")
    sent = (span["attributes"].get("gen_ai.request.model") for span in backend.spans)
    assert list(filter(None, sent)) == list(MODELS.values())
    assert {row["model"] for row in machine.json("report", "--by", "model")["rows"]} == set(MODELS)
    assert machine.upload()["sent"] == 0


def test_a_command_in_a_tools_name_is_not_even_stored(machine, backend):
    Session().user().reply(1, ["bash MARK_command", "mcp__shop.read"]).write(machine.sessions)
    assert markers(what_left(machine) + everything_in(machine.data)) == set()
    names = {span["name"] for span in backend.spans}
    assert {"execute_tool invalid_tool_name", "execute_tool mcp__shop.read"} < names


@pytest.mark.slow
def test_a_review_lists_every_name(machine):
    parent = Session(agent="omp").prompt()
    folder = parent.write(machine.sessions).with_suffix("")
    names = [f"Helper{number:03}" for number in range(200)] + ["ContosoTakeoverMemo"]
    for number, name in enumerate(names, 2):
        Session(number, START + number, agent="omp").prompt(number).write(folder, f"{name}.jsonl")
    Session(999, START - 5, id="nightly-audit").prompt().write(machine.sessions)
    machine.run("export", "--settle", "0", "-o", "out.zip")
    for command in (["upload", "--fields", "--settle", "0"], ["inspect", "out.zip"]):
        values = {field["key"]: field["values"] for field in machine.json(*command)["fields"]}
        assert values["omp.agent.id"] == sorted([*names, "Main"])
        assert (values["session.id"], values["gen_ai.tool.call.id"]) == (["nightly-audit"], None)
        text = machine.run(*command).stdout
        assert "ContosoTakeoverMemo" in text and " 202 " in text and "more: see" in text
