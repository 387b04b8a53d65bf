import shutil
import stat

import pytest

from replay import api
from replay.store import refresh
from tests.support.sessions import DAY, START, Session, write_many


def parts(machine):
    return sorted((machine.data / "store/usual").glob("*.parquet"))


def test_only_new_and_changed_files_are_read(machine):
    write_many(machine.sessions, 3)
    assert [machine.send().intake.files_read for _ in range(2)] == [3, 0]
    Session(9).prompt(111).write(machine.sessions)
    assert machine.send().intake.files_read == 1
    Session(9).prompt(222).write(machine.sessions)  # in place, and the same size
    assert machine.total()["total_tokens"] == 12 + 444


def test_usual_sessions_outlive_their_files_and_others_do_not(machine, tmp_path):
    write_many(machine.sessions, 2)
    theirs = Session(7).prompt().write(tmp_path / "theirs")
    assert (machine.total()["sessions"], machine.total(theirs.parent)["sessions"]) == (2, 1)
    shutil.rmtree(machine.sessions)
    theirs.unlink()
    assert machine.total(theirs.parent)["sessions"] == 0
    assert machine.upload()["sessions"] == 2


def test_a_session_outlives_being_overwritten_by_another(machine):
    for number in (1, 2):
        Session(number, START + number).prompt().write(machine.sessions, "export.jsonl")
        assert machine.total()["sessions"] == number


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"x" * len(data)])
def test_a_damaged_part_is_rebuilt_or_named(machine, damage):
    tokens = write_many(machine.sessions, 3)
    machine.send()
    parts(machine)[0].write_bytes(damage(parts(machine)[0].read_bytes()))
    assert machine.total("--by", "tool")["total_tokens"] == tokens
    (gone := min(machine.sessions.iterdir())).unlink()
    parts(machine)[0].write_bytes(damage(parts(machine)[0].read_bytes()))
    assert f"the only copy of {gone}" in machine.run("report", code=1).stderr
    assert machine.total()["sessions"] == 2


def test_a_damaged_catalog_is_made_again_from_the_parts(machine):
    tokens = write_many(machine.sessions, 3)
    machine.total()
    min(machine.sessions.iterdir()).unlink()
    for pattern in ("catalog.sqlite", "rollup*.sqlite"):
        [file] = (machine.data / "store/usual").glob(pattern)
        file.write_bytes(b"junk" * 999)
        assert machine.total()["total_tokens"] == tokens


def test_many_runs_leave_few_files(machine):
    lasting = Session(999)
    for night in range(1, 31):
        path = Session(night, START + night * DAY).prompt(1).write(machine.sessions)
        lasting.prompt(1).write(machine.sessions)
        sessions = api.sessions(config=machine.config)
        path.unlink()
    assert sessions["total_tokens"].sum() == 120
    assert len(parts(machine)) <= 10


def test_worker_processes_give_the_same_and_need_no_main_guard(machine, monkeypatch, tmp_path):
    tokens = write_many(tmp_path / "many", 6)
    monkeypatch.setattr(refresh, "CHUNK_BYTES", 1)
    assert api.sessions(tmp_path / "many", config=machine.config)["total_tokens"].sum() == tokens


def test_runs_at_the_same_time_agree(machine):
    tokens = write_many(machine.sessions, 20)
    runs = [machine.start("report", "--format", "csv", "--by", "agent") for _ in range(4)]
    [(printed, _)] = {run.communicate() for run in runs}
    assert f",{tokens}," in printed


def test_everything_kept_is_private(machine):
    write_many(machine.sessions, 1)
    machine.upload()
    machine.total()
    kept = [machine.data, *machine.data.rglob("*")]
    assert [path for path in kept if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_a_snapshot_outlasts_another_runs_changes(machine):
    Session().prompt(1).write(machine.sessions)
    with api.reporting(config=machine.config) as reporter:
        Session().prompt(1).prompt(1).write(machine.sessions)
        assert machine.total()["prompts"] == 2
        assert reporter.health().total["prompts"] == 1
    Session(2).prompt().write(machine.sessions)
    machine.total()
    assert len(parts(machine)) == 2


def test_a_lost_catalog_brings_nothing_back_under_a_path(machine, tmp_path):
    write_many(tmp_path / "theirs", 3)
    machine.total(tmp_path / "theirs")
    min((tmp_path / "theirs").iterdir()).unlink()
    next(machine.data.glob("store/*/catalog.sqlite")).write_bytes(b"junk" * 999)
    assert machine.total(tmp_path / "theirs")["sessions"] == 2
