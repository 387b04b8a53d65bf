import errno
import io
import itertools
import os
import shutil
import sqlite3
import stat
import time
from contextlib import closing
from pathlib import Path

import pytest

from replay import api
from replay.formats import jsonl
from replay.job import start
from replay.rollup.cache import HEAD_START
from replay.sources import files
from replay.store import refresh
from tests.support.machine import CASES, ROOT
from tests.support.sessions import DAY, HOUR, START, Session, write_many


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


def test_reading_does_not_wait_for_a_report_that_is_filling_the_cache(machine):
    write_many(machine.sessions, 1)
    machine.total()
    [cache] = machine.data.glob("store/usual/rollup-*.sqlite")
    tokens = write_many(machine.sessions, 2)
    with closing(sqlite3.connect(cache)) as other:
        other.execute("BEGIN IMMEDIATE")
        with start((), {"config": machine.config}, head_start=HEAD_START) as job:
            assert job.intake.files_read == 2
    assert machine.total()["total_tokens"] == tokens


def test_a_damaged_catalog_is_made_again_from_the_parts(machine):
    tokens = write_many(machine.sessions, 3)
    machine.total()
    min(machine.sessions.iterdir()).unlink()
    for pattern in ("catalog.sqlite", "rollup*.sqlite"):
        [file] = (machine.data / "store/usual").glob(pattern)
        file.write_bytes(b"junk" * 999)
        assert machine.total()["total_tokens"] == tokens


@pytest.mark.slow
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


CHANGES = {
    "cut to its header": lambda lines: lines[:1],
    "cut before a result": lambda lines: lines[:3],
    "emptied": lambda lines: [],
    "without one reply": lambda lines: lines[:4] + lines[5:],
    "without usage": lambda lines: [line.replace(b'"usage"', b'"other"') for line in lines],
    "filled with junk": lambda lines: [b"junk"],
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_what_was_once_read_stays_counted(machine, backend, change):
    session = Session().user().reply(1, ["read"]).result(isError=True).reply(0).prompt(10)
    path = session.write(machine.sessions)
    before, lines = api.spans(config=machine.config), session.lines()
    path.write_bytes(b"".join(change(lines)))
    assert api.spans(config=machine.config).equals(before)

    added = session.prompt(100).lines()[len(lines) :]
    for now in ([*(change(lines) or lines[:1]), *added], session.lines()):
        path.write_bytes(b"\n".join(now))
        machine.send()
        total = api.sessions(config=machine.config).row(0, named=True)
        assert [total[key] for key in ("total_tokens", "model_calls", "tool_errors")] == [221, 6, 1]
    assert (backend.tokens, backend.repeated()) == (221, [])


def test_a_path_covers_only_what_its_file_holds_now(machine, tmp_path):
    path = Session().prompt(1).prompt(10).write(tmp_path)
    machine.total(path)
    Session().prompt(1).write(tmp_path)
    assert machine.total(path)["total_tokens"] == 2


def test_text_that_is_taken_out_of_a_file_does_not_stay_with_its_call(machine, backend):
    Session().user().reply(1).user("pasted by mistake").reply(10).write(machine.sessions)
    api.export(output=machine.home / "out.zip", with_content=True, config=machine.config)
    Session().user().reply(1).write(machine.sessions)
    machine.send(with_content=True)
    assert backend.tokens == 11 and not any(b"by mistake" in p["body"] for p in backend.posts)


def test_a_journal_that_is_deleted_unsealed_stays_counted(machine):
    (machine.data / "recordings").mkdir(parents=True)
    journal = machine.data / f"recordings/{int(time.time() * 1000)}-{os.getpid()}-a.journal"
    shutil.copy(CASES / "recording-misses-corrected-cost/sessions/recording-0.journal", journal)
    assert machine.total()["total_tokens"] == 1111
    journal.unlink()
    assert machine.total()["total_tokens"] == 1111


@pytest.mark.parametrize("restored", ["*", "catalog.sqlite"])
@pytest.mark.slow
def test_a_backup_copied_over_the_store_loses_no_newer_session(machine, tmp_path, restored):
    store, lasting = machine.data / "store/usual", Session(99)
    for night in range(1, 13):
        path = Session(night, START + night * DAY).prompt(1).write(machine.sessions)
        lasting.prompt(1).write(machine.sessions)
        api.sessions(config=machine.config)
        path.unlink()
        if night == 2:
            shutil.copytree(store, tmp_path / "backup")
    shutil.rmtree(machine.sessions)
    for file in (tmp_path / "backup").glob(restored):
        shutil.copy2(file, store)
    for _ in range(2):
        total = machine.total()
        assert (total["sessions"], total["total_tokens"]) == (13, 48)


def test_a_killed_runs_log_is_not_believed_of_a_restored_catalog(machine, tmp_path):
    catalog, numbers = machine.data / "store/usual/catalog.sqlite", itertools.count(1)

    def read_and_delete(count):
        for number in itertools.islice(numbers, count):
            Session(number, START + number * HOUR).prompt(1).write(machine.sessions)
        machine.total()
        shutil.rmtree(machine.sessions)

    read_and_delete(30)
    shutil.copy(catalog, tmp_path / "backup")
    read_and_delete(80)
    with closing(sqlite3.connect(catalog)) as reader:  # which keeps the log from being emptied
        reader.executescript("BEGIN; SELECT * FROM state")
        read_and_delete(1)
        log = Path(f"{catalog}-wal").read_bytes()
    shutil.copy(tmp_path / "backup", catalog)
    Path(f"{catalog}-wal").write_bytes(log)
    assert log and [machine.total()["sessions"] for _ in range(2)] == [111, 111]


def test_damage_to_what_a_cut_file_left_is_told(machine):
    path = Session().prompt(1).prompt(10).write(machine.sessions)
    machine.total()
    Session().prompt(1).write(machine.sessions)
    machine.total()
    for part in parts(machine):
        part.write_bytes(b"junk")
    assert f"earlier calls in {path}" in machine.run("report", code=1).stderr


def test_a_file_cut_to_its_header_keeps_its_agent(machine):
    session = Session().user(attribution="user").reply()
    path = session.write(machine.sessions)
    machine.total()
    path.write_bytes(session.lines()[0])
    assert api.sessions(config=machine.config)["agent"].to_list() == ["omp"]


@pytest.mark.parametrize("usual", [False, True])
def test_a_read_that_broke_off_is_made_whole_by_the_next(machine, backend, monkeypatch, usual):
    class Failing(io.BufferedReader):
        def read(self, size=-1):
            if self.tell() > 900:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(size)

    Session().prompt(1).prompt(10).prompt(100).write(machine.sessions)
    paths = [] if usual else [machine.sessions]
    with monkeypatch.context() as patch:
        patch.setattr(jsonl, "BLOCK_BYTES", 1000)
        patch.setattr(files, "open_source", lambda path: Failing(io.FileIO(path)))
        with api.reporting(*paths, config=machine.config) as reporter:
            assert 0 < reporter.usage().total["total_tokens"] < 222
        assert api.upload(*paths, settle=0, config=machine.config).exit_code == 1
    machine.send(*paths)
    assert machine.total(*paths)["total_tokens"] == backend.tokens == 222


@pytest.mark.parametrize(("rules", "files_read"), [("EVENT_RULES", 2), ("SPAN_RULES", 0)])
@pytest.mark.slow
def test_new_rules_make_again_what_the_old_ones_made(machine, backend, tmp_path, rules, files_read):
    write_many(machine.sessions, 2)
    machine.upload()
    release = shutil.copytree(ROOT / "replay", tmp_path / "release/replay")
    for module, old, new in (
        ("model/versions.py", f"{rules} = ", f"{rules} = 100 + "),
        ("model/spans.py", '"delivery-mirror"', '"large"'),
        ("rollup/facts.py", '"aborts": is_model_call &', '"aborts": is_model_call |'),
    ):
        (release / module).write_text((release / module).read_text().replace(old, new))
    assert machine.total()["aborts"] == 0
    machine.env["PYTHONPATH"] = release.parent
    account, total = machine.upload(), machine.total()
    assert (account["files_read"], account["sent"]) == (files_read, 0)
    assert (total["model_calls"], total["aborts"]) == ((0, 0) if files_read else (4, 4))
    assert len(list(machine.data.glob("store/usual/rollup*.sqlite"))) == 1
