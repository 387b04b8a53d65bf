"""Every scenario's captured events, played to the real recorder."""

import gzip
import json
import re
import shutil
import subprocess
from datetime import datetime
from pathlib import Path

import polars as pl
import pytest

from replay import api
from replay.model.tokens import TOKENS
from replay.recorder.install import install, slot_of
from tests.integration.tools import NODE, recordings
from tests.support.live import live_spans, pairs
from tests.support.machine import CASES, SCENARIOS, sources_in
from tests.support.markers import EXPORTED, SECRET, everything_in, markers, planted
from tests.support.sessions import Session
from tests.test_counting import COMPACTIONS, ERRORS, USAGE


def events_of(name):
    lines = gzip.decompress((SCENARIOS / name / "events.jsonl.gz").read_bytes()).split(b"\n")
    return [json.loads(line) for line in lines if line]


NAMES = [str(path.relative_to(SCENARIOS)) for path in sorted(SCENARIOS.glob("*/*"))]
NAMES = [name for name in NAMES if events_of(name)]
#: Work that one source alone saw: how many turn, chat and tool spans the other lacks.
ONLY_RECORDED = {"omp/empty-reply": 2}
ONLY_IN_FILES = {"omp/v14.9.9-old-subagent": 8}


def feed(machine, agent, events, copies=1, after_install=lambda recorder: None, **env):
    slot = slot_of(machine.config, agent, None)
    install(machine.config, slot)
    after_install(slot.path)
    play(slot.path, events, machine.env | env, copies)


def play(recorder, events, env, copies=1):
    command = [NODE, "--no-warnings", Path(__file__).with_name("feed.mjs"), recorder, str(copies)]
    text = "\n".join(map(json.dumps, events))
    done = subprocess.run(command, input=text, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def ids_of(machine, *paths):
    spans = api.spans(*paths, config=machine.config)
    wanted = pl.col("kind").is_in(["turn", "chat", "tool"]) & pl.col("purpose").is_null()
    return set(spans.filter(wanted)["span_id"])


@pytest.mark.parametrize("name", NAMES)
def test_a_recording_agrees_with_the_files_and_with_live(new_machine, name):
    machine, files = new_machine(), sources_in(SCENARIOS / name)
    feed(machine, name.split("/")[0], events_of(name))
    machine.send()
    recorded, written = ids_of(machine), ids_of(machine, *files)
    assert len(recorded - written) == ONLY_RECORDED.get(name, 0)
    assert len(written - recorded) == ONLY_IN_FILES.get(name, 0)

    for ours, live in pairs(machine.backend.spans, live_spans(SCENARIOS / name)):
        kind = ours["attributes"]["fi.span.kind"]
        cut_short = any(
            key.endswith("incomplete") for key in ours["attributes"] | live["attributes"]
        )
        if (
            kind != "AGENT"
            and not cut_short
            and not (".prompt" in ours["name"] and "retried" in name)
        ):
            # The probe and the live extension each read the clock for themselves.
            assert ours["start"] == pytest.approx(live["start"], abs=0 if kind == "LLM" else 60), (
                ours
            )
            assert ours["end"] == pytest.approx(live["end"], abs=60), ours

    other, both = new_machine(), [recordings(machine), *files]
    machine.send(*both)
    other.send(*files)
    other.send(*both)
    tokens = api.sessions(*both, config=machine.config)["total_tokens"].sum()
    assert machine.backend.tokens == other.backend.tokens == tokens
    assert machine.backend.repeated() == other.backend.repeated() == []
    prompts = json.loads((SCENARIOS / name / "expected.json").read_text())["total"].get(
        "prompts", 5
    )
    if name != "omp/sigkill-first-call":
        assert api.sessions(*both, config=machine.config)["prompts"].sum() == prompts


def events_telling(entries):
    """The events that the agent would have fired for a session file's entries."""
    header = next(entry for entry in entries if entry["type"] == "session")
    kinds = {
        "message": ("message_end", "message"),
        "compaction": ("session_compact", "compactionEntry"),
    }
    for entry in entries:
        if entry["type"] in kinds:
            kind, field = kinds[entry["type"]]
            yield {
                "event": {"type": kind, field: entry.get("message", entry)},
                "ctx": {"sessionId": header["id"], "header": header},
                "t": round(datetime.fromisoformat(entry["timestamp"]).timestamp() * 1000),
            }


def odd_replies():
    session = Session()
    for text in (text for texts in ERRORS.values() for text in texts):
        session.user().failure(text)
    for usage, _ in USAGE.values():
        session.user().reply(usage=usage)
    for fields, *_ in COMPACTIONS.values():
        session.wait(9).entry("compaction", **fields)
    image = {"model": "painter", "usage": {"promptTokenCount": 3}, "revisedPrompt": "PRIVATE"}
    session.reply(1, ["generate_image"]).result(toolName="generate_image", details=image)
    free_text = {"PRIVATE key": [{"agent": "PRIVATE text", "model": "PRIVATE text"}]}
    return session.reply(1, ["ask"]).result(usage={"input": 5}, details=free_text).entries


@pytest.mark.parametrize(
    "case", ["invented", "pi-subagents-*", "official-*-example", "omp-pause-turn"]
)
def test_a_recording_has_all_that_counting_needs(machine, case):
    files = CASES.glob(f"{case}/sessions/*/*.jsonl")
    sessions = [list(map(json.loads, file.read_bytes().splitlines())) for file in files]
    (folder := machine.home / "files").mkdir()
    for number, entries in enumerate(sessions or [odd_replies()]):
        (folder / f"{number}.jsonl").write_text("\n".join(map(json.dumps, entries)))
        feed(machine, "omp" if "omp" in case else "pi", list(events_telling(entries)))
    assert not re.search(rb"PRIVATE|Invented|small shop|README", everything_in(machine.data))
    columns = "span_id", "model", "purpose", "error_kind", "cost", "unmetered_times", *TOKENS
    recorded, written = (api.spans(*paths, config=machine.config) for paths in ([], [folder]))
    assert recorded.select(columns).sort("span_id").equals(written.select(columns).sort("span_id"))


def test_loaded_twice_it_yields_each_span_once(machine):
    feed(machine, "pi", events_of("pi/nested-tools"), copies=2)
    spans = api.spans(recordings(machine, 2), config=machine.config)
    assert (
        spans.height
        == api.spans(SCENARIOS / "pi/nested-tools/sessions", config=machine.config).height
    )


def test_a_prompt_that_the_recorder_saw_end_is_final_at_once(machine):
    feed(machine, "pi", events_of("pi/sigkill"))
    account = machine.send(settle=10**8)
    assert (account.sent, account.held_back) == (4, 8)


def test_an_event_after_sealing_joins_the_recording(machine):
    feed(machine, "omp", events_of("omp/basic"))
    [sealed] = recordings(machine).glob("*.parquet")
    before = pl.read_parquet(sealed)
    late = {"type": "auto_retry_end", "seq": before.height, "time": 1_800_000_000_000, "data": {}}
    sealed.with_suffix(".journal").write_text(json.dumps(late))
    machine.total()
    assert pl.read_parquet(sealed)["type"].to_list() == [*before["type"], "auto_retry_end"]


@pytest.mark.parametrize("capture", ["", "yes"])
def test_what_a_recording_holds(machine, backend, capture):
    for agent in ("pi", "omp"):
        events = [event for name in NAMES if name.startswith(agent) for event in events_of(name)]
        for event in events:
            field = "payload" if "payload" in event else "event"
            event[field] = planted(event[field])
        # Without a Python the journals stay, and are searched too.
        feed(machine, agent, events, after_install=without_python, FI_CAPTURE_CONTENT=capture)
    assert markers(everything_in(machine.data)) <= (EXPORTED if capture else set())
    machine.upload()
    assert markers(b"".join(post["body"] for post in backend.posts)) == set()
    machine.upload("--resend", FI_CAPTURE_CONTENT="1")
    everything = everything_in(machine.data) + b"".join(post["body"] for post in backend.posts)
    assert markers(backend.posts[-1]["body"]) >= ({"text"} if capture else set())
    assert SECRET.encode() not in everything
    assert {path.stat().st_mode & 0o077 for path in (machine.data / "recordings").iterdir()} == {0}


def test_it_can_be_turned_off_for_a_run(machine):
    feed(machine, "pi", events_of("pi/basic"), REPLAY_RECORD="0")
    assert not list((machine.data / "recordings").iterdir())


def test_a_command_in_a_tools_name_is_not_recorded(machine):
    events = json.loads(json.dumps(events_of("pi/basic")).replace('"read"', '"read MARK_command"'))
    feed(machine, "pi", events, after_install=without_python)
    assert markers(everything_in(machine.data)) == set()
    assert "invalid_tool_name" in machine.run("report", "--by", "tool").stdout


def without_python(recorder):
    recorder.write_text(recorder.read_text().replace("bin/python", "bin/no-python"))


def test_a_missing_python_loses_nothing_and_status_tells(machine):
    feed(machine, "pi", events_of("pi/basic"), after_install=without_python)
    assert "could not start Python (ENOENT)" in machine.run("status").stdout
    assert machine.total(recordings(machine))["total_tokens"] == 4265


def test_a_folder_that_cannot_be_written_harms_nothing_and_status_tells(machine):
    def block(recorder):
        shutil.rmtree(machine.data)
        machine.data.touch()

    feed(machine, "pi", events_of("pi/basic"), after_install=block)
    machine.data.unlink()
    assert "could not record an event" in machine.run("status").stdout
