import hashlib
import io
import json
import random
import shutil
import sys
import zipfile

import polars as pl
import pytest

from replay import api
from replay.formats import bundle
from replay.model import spans
from replay.store import batches
from tests.support.backend import by_id, from_json, spans_in
from tests.support.machine import SAMPLES, SCENARIOS
from tests.support.sessions import DAY, START, Session, write_many

ALL = sorted(SCENARIOS.glob("*/*/sessions"))
WITHOUT_NETWORK = """
import sys
def refuse(event, args):
    if event.startswith("socket."):
        raise SystemExit("a socket was used")
from replay.cli import main
sys.addaudithook(refuse)
sys.exit(main())
"""


@pytest.mark.slow
def test_a_bundle_gives_what_a_direct_upload_does(new_machine, tmp_path):
    inside, outside, direct = new_machine(), new_machine(), new_machine()
    inside.command = [sys.executable, "-c", WITHOUT_NETWORK]
    file = tmp_path / "out" / "any name"
    file.parent.mkdir()
    inside.run("export", *ALL, "--settle", "0", "-o", file, FI_API_KEY=None, FI_PROJECT_NAME=None)
    outside.json("upload", file.parent)
    direct.upload(*ALL)
    assert by_id(outside.backend.spans) == by_id(direct.backend.spans)
    assert outside.upload(file, *ALL)["sent"] == 0
    for args in (["--by", "day,model,purpose,tool"], ["--errors", "--agent", "omp"]):
        assert (
            outside.total(file, *args)
            == direct.total(*ALL, *args)
            == direct.total(file, *ALL, *args)
        )
    assert "subagent" in outside.run("show", "01a2d53f-3fbb", file).stdout


@pytest.mark.slow
def test_the_same_spans_give_the_same_bytes(new_machine, tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "PART_SPANS", 50)
    first, second, third = (tmp_path / f"{number}.zip" for number in range(3))
    api.export(*ALL[:20], output=first, settle=0, config=new_machine().config)
    monkeypatch.setattr(batches, "BATCH_EVENTS", 25)
    copy = shutil.copytree(ALL[3], tmp_path / "copy")
    api.export(copy, *ALL[:20], output=second, settle=0, config=new_machine().config)
    api.export(first, output=third, config=new_machine().config)
    assert first.read_bytes() == second.read_bytes() == third.read_bytes()


@pytest.mark.parametrize("seed", range(3))
def test_bundles_may_overlap_and_come_in_any_order(new_machine, tmp_path, seed):
    inside, outside, session, files = new_machine(), new_machine(), Session(), []
    (tmp_path / "bundles").mkdir()
    for day in range(4):
        session.wait(DAY).prompt(10**day).write(inside.sessions)
        files.append(tmp_path / "bundles" / f"{day}.zip")
        api.export(output=files[-1], config=inside.config)
    for file in [*random.Random(seed).choices(files, k=4), tmp_path / "bundles"]:
        outside.send(file)
    assert outside.backend.tokens == outside.total(tmp_path / "bundles")["total_tokens"] == 2222
    counts = [s["attributes"]["pi.prompt.count"] for s in outside.backend.spans if not s["parent"]]
    assert counts == sorted(set(counts)) and counts[-1] == 4
    assert not outside.backend.repeated()


def rezipped(file, change):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in change(members).items():
            archive.writestr(name, data)


def manifest_with(**fields):
    return lambda m: m | {"manifest.json": json.dumps(json.loads(m["manifest.json"]) | fields)}


DAMAGE = {
    "not a whole zip": lambda file: file.write_bytes(file.read_bytes()[:-30]),
    "checksum": lambda file: rezipped(file, lambda m: m | {"spans/00001.parquet": b"PAR1"}),
    "manifest.json is missing": lambda file: rezipped(file, lambda m: dict(list(m.items())[:-1])),
    "not in the manifest": lambda file: rezipped(file, lambda m: m | {"secret.txt": b"x"}),
    "does not describe": lambda file: rezipped(file, manifest_with(spans=3)),
    "lacks the column kind": lambda file: rezipped(file, with_columns(lambda s: s.drop("kind"))),
    "format 9 is newer": lambda file: rezipped(file, manifest_with(version=9)),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_nothing_of_a_damaged_bundle_is_sent(machine, backend, tmp_path, monkeypatch, cause):
    monkeypatch.setattr(bundle, "PART_SPANS", 10)
    write_many(machine.sessions, 3)
    api.export(output=(file := tmp_path / "week.zip"), config=machine.config)
    DAMAGE[cause](file)
    sound = Session(9).prompt(5).write(tmp_path / "sound")
    for args in (["inspect", file], ["upload", file, sound]):
        told = machine.run(*args, code=1).stderr
        assert f"{file}: " in told and cause in told
    assert backend.tokens == 10


def with_columns(change):
    def in_each_part(members):
        manifest = json.loads(members["manifest.json"])
        for part in manifest["parts"]:
            change(pl.read_parquet(members[part["name"]])).write_parquet(buffer := io.BytesIO())
            members[part["name"]] = buffer.getvalue()
            part["sha256"] = hashlib.sha256(buffer.getvalue()).hexdigest()
        return members | {"manifest.json": json.dumps(manifest | {"added_later": True})}

    return in_each_part


@pytest.mark.parametrize(
    "change",
    [
        lambda part: part.with_columns(added_later=pl.lit("PRIVATE")),
        lambda part: part.drop("ttft_ms", "input", "fingerprint", "rules", "pool"),
        lambda part: part.with_columns(input=None),
        lambda part: part.select(reversed(part.columns)),
    ],
)
def test_a_bundle_may_lack_optional_columns_and_have_unknown_ones(machine, backend, change):
    tokens = write_many(machine.sessions, 3)
    api.export(output=(file := machine.home / "week.zip"), config=machine.config)
    rezipped(file, with_columns(change))
    assert api.spans(file, config=machine.config).equals(api.spans(config=machine.config))
    machine.send(file)
    assert (backend.tokens, machine.send().sent) == (tokens, 0)


def test_a_bundle_holds_all_of_a_span():
    """A new column of the span table needs a place in a new format, to cross an air gap."""
    assert dict(spans.SCHEMA | spans.IDENTITY_SCHEMA) == bundle.COLUMNS


def test_inspect_lists_every_attribute_that_would_be_sent(machine, backend, tmp_path):
    machine.run("export", SAMPLES, "--settle", "0", "-o", file := tmp_path / "samples.zip")
    found = machine.json("inspect", file)
    machine.upload(file)
    sent = {key for span in backend.spans for key in span["attributes"]}
    assert {field["key"] for field in found["fields"]} == sent | {"(span name)", "(status message)"}
    assert (found["manifest"]["spans"], found["manifest"]["content"]) == (len(backend.spans), False)
    assert "gen_ai.tool.name" in machine.run("inspect", file).stdout


def test_the_otlp_file_format(machine, backend, tmp_path):
    file = tmp_path / "traces.jsonl"
    machine.run("export", SAMPLES, "--settle", "0", "-o", file)
    machine.upload(SAMPLES)
    written = [
        span for line in file.read_bytes().splitlines() for span in spans_in(from_json(line))
    ]
    assert by_id(written) == by_id(backend.spans)


def test_many_peoples_bundles_are_reported_by_user(new_machine, tmp_path):
    (team := tmp_path / "team").mkdir()
    for number, user in enumerate(["dev-a", "dev-b"], 1):
        machine = new_machine()
        Session(number, START + number * DAY).prompt(number).write(machine.sessions)
        machine.run("export", "-o", team / f"{user}.zip", REPLAY_USER=user)
    rows = new_machine().json("report", team, "--by", "user")["rows"]
    found = [(row["user"], row["total_tokens"], row["last_activity"][:10]) for row in rows]
    assert found == [("dev-b", 4, "2026-09-23"), ("dev-a", 2, "2026-09-22")]
