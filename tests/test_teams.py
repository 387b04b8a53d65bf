"""Who spent it, on what, and who has stopped reporting."""

import shutil
import subprocess
import time
from datetime import UTC, datetime, timedelta

import pytest

from replay import api
from replay.teams.repos import repo_of
from tests.support.machine import ROOT
from tests.support.markers import everything_in
from tests.support.sessions import Session

TODAY = datetime.now(UTC).date()
PEOPLE = "user,Team,Cost Centre\nerin,Zürich,7\nomar,web,\n"


def git(folder, *args):
    who = "-c", "user.name=dev", "-c", "user.email=dev@example.com"
    subprocess.run(["git", *who, *map(str, args)], cwd=folder, check=True, capture_output=True)


def checkout(folder, origin=None):
    folder.mkdir(parents=True)
    git(folder, "init", "-b", "main")
    git(folder, "commit", "--allow-empty", "-m", "first")
    if origin:
        git(folder, "remote", "add", "origin", origin)
    return folder


def work(machine, number, cwd, tokens, start=None):
    session = Session(number, cwd=str(cwd), **{"start": start} if start else {})
    session.user().reply(tokens).write(machine.sessions)


def tokens_by(machine, key, *args):
    rows = machine.json("report", "--by", key, *args)["rows"]
    return {row[key]: row["total_tokens"] for row in rows}


def exported_on(machine, days_ago, folder, monkeypatch, **options):
    with monkeypatch.context() as patch:
        then = time.time() - days_ago * 86_400
        patch.setattr("time.time", lambda: then)
        return api.export(output=folder, settle=0, config=machine.config, **options)


@pytest.fixture
def bundles(new_machine, tmp_path):
    """Erin spent 1,000 tokens, Omar 200, and somebody who set no user 30."""
    (folder := tmp_path / "bundles").mkdir()
    for number, (user, tokens) in enumerate({"erin": 1000, "Omar": 200, None: 30}.items(), 1):
        machine = new_machine()
        machine.configure('share = ["repo"]\n[labels]\nteam = "payments"' if user == "erin" else "")
        work(machine, number, "/src/shop", tokens)
        done = machine.run("export", "-o", folder, REPLAY_USER=user)
        assert ("No user is set" in done.stderr) == (not user)
    return folder


@pytest.mark.parametrize(
    ("url", "repo"),
    [
        ("git@github.com:acme/shop.git", "acme/shop"),
        ("https://erin:t0/k@n@github.com/acme/shop/", "acme/shop"),
        ("https://t0ken@example.com/shop.git?access_token=t0ken#x", "shop"),
        ("ssh://git@example.com:2222/acme/group/shop.git", "group/shop"),
        ("https://dev.azure.com/acme/store/_git/shop", "store/shop"),
        ("gh:acme/shop", "acme/shop"),
        ("https://example.com/acme/shop;token=t0ken", "acme/shop"),
        ("https://example.com/acme/shop?login=erin@t0ken/x", ""),
        ("/home/erin/shop/.git", "shop"),
        ("file:///home/erin/shop.git", "shop"),
        (r"C:\Users\erin\shop", "shop"),
        ("https://erin:t0ken@example.com", ""),
    ],
)
def test_a_remote_is_named_without_host_or_credentials(url, repo):
    assert repo_of(url) == repo


def test_subfolders_and_worktrees_are_one_repo_also_when_gone(machine):
    shop = checkout(machine.home / "src/shop", "https://erin:hunter2@example.com/acme/shop.git")
    (shop / "api").mkdir()
    git(shop, "worktree", "add", tree := machine.home / "trees/fix")
    local = checkout(machine.home / "src/notes")
    git(local, "worktree", "add", never_seen := machine.home / "trees/draft")
    shutil.rmtree(never_seen)
    folders = shop, shop / "api", tree, local, never_seen, r"C:\code\blog", r"c:\code\blog"
    for number, cwd in enumerate(folders):
        work(machine, number + 1, cwd, 10**number)
    assert len(tokens_by(machine, "project")) == 6
    for gone in ("src", "trees"):
        shutil.rmtree(machine.home / gone)
    assert tokens_by(machine, "repo") == {"acme/shop": 111, "notes": 11_000, "blog": 1_100_000}
    assert b"hunter2" not in everything_in(machine.data)
    machine.run("forget", "--where", "session=*", "--yes")
    assert b"acme/shop" not in everything_in(machine.data)


def test_a_folder_that_holds_another_clone_keeps_its_past(machine):
    scratch = checkout(machine.home / "scratch", "git@example.com:acme/old.git")
    work(machine, 1, scratch, 1)
    machine.total()
    shutil.rmtree(scratch)
    checkout(scratch, "git@example.com:acme/new.git")
    work(machine, 2, scratch, 20, start=round(time.time() * 1000))
    assert tokens_by(machine, "repo") == {"acme/old": 1, "acme/new": 20}
    git(scratch, "remote", "set-url", "origin", "git@example.com:acme/renamed.git")
    assert tokens_by(machine, "repo") == {"acme/old": 1, "acme/renamed": 20}


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.slow
def test_labels_leave_and_the_repo_only_if_shared(new_machine, shared):
    machine, collector = new_machine(), new_machine()
    machine.configure('share = ["repo"]\n' * shared + '[labels]\nCost-Centre = 7\nteam = "pay é"')
    work(machine, 1, checkout(machine.home / "shop", "git@example.com:acme/shop.git"), 5)
    machine.upload()
    machine.run("export", "-o", bundle := machine.home / "all.zip")
    collector.configure('[labels]\nteam = "platform"')
    collector.upload(bundle)
    for span in (*machine.backend.spans, *collector.backend.spans):
        told = {
            k: v for k, v in span["attributes"].items() if k.startswith(("vcs.", "replay.label."))
        }
        labels = {"replay.label.cost_centre": "7", "replay.label.team": "pay é"}
        assert told == labels | ({"vcs.repository.name": "acme/shop"} if shared else {})
    assert tokens_by(collector, "team", bundle) == tokens_by(machine, "team") == {"pay é": 5}
    assert tokens_by(collector, "project", bundle) == {"acme/shop" if shared else None: 5}
    assert tokens_by(machine, "team", machine.sessions) == {None: 5}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[labels]\nteam = "a"\nexclude = "/secret"', "must stand above [labels]"),
        ('[labels]\nmodel = "a"', "cannot be named"),
        ("[labels]\nteam = []", "must be a text"),
        ('labels = "a"', "must be a table"),
        ('share = ["path"]', "cannot share"),
    ],
)
def test_faulty_team_settings_are_named(machine, text, cause):
    machine.configure(text)
    assert cause in machine.run("report", code=2).stderr


@pytest.mark.slow
def test_where_picks_by_any_key(machine, bundles):
    def picked(*pairs, more=()):
        flags = [f"--where={pair}" for pair in pairs]
        return machine.total(bundles, *flags, *more)

    expected = {
        ("user=erin",): 1000,
        ("user=erin", "user=O*"): 1200,
        ("user=",): 30,
        ("Team=payments", "repo=shop"): 1000,
        ("team=payments", "user=Omar"): 0,
        ("month=2026-09", "model=large"): 1230,
        ("day=2026-09-01",): 0,
    }
    assert {pairs: picked(*pairs)["total_tokens"] for pairs in expected} == expected
    assert picked("user=erin", more=["--errors"])["model_calls"] == 1
    assert picked(more=["--since", "2026-09", "--until", "2026-09"])["total_tokens"] == 1230
    assert Session(2).id in machine.run("show", "last", bundles, "--where", "user=Omar").stdout
    assert "team" in machine.run("report", bundles, "--by", "taem", code=2).stderr


@pytest.mark.slow
def test_where_picks_whole_sessions_to_send(machine, bundles):
    for pair in ("taem=payments", "model=large"):
        machine.run("upload", bundles, "--where", pair, code=2)
    assert machine.send(bundles, where={"user": []}).sent == 0
    machine.upload(bundles, "--where", "team=payments")
    assert machine.backend.tokens == 1000
    machine.run("export", bundles, "--where", "user=Omar", "-o", "omar.zip")
    assert machine.total(machine.home / "omar.zip")["total_tokens"] == 200
    machine.upload(bundles)
    assert machine.backend.tokens == 1230


@pytest.mark.parametrize("command", ["report", "upload"])
def test_user_is_refused_among_several(machine, bundles, command):
    assert "--where user=erin" in machine.run(command, bundles, "--user", "erin", code=2).stderr
    next(bundles.glob("Omar-*")).unlink()
    machine.run(command, bundles, "--user", "erin", code=2)


def test_only_a_first_upload_tells_of_no_user(machine):
    for number in (1, 2):
        work(machine, number, "/src/shop", 1)
        assert ("No user is set" in machine.run("upload").stderr) == (number == 1)


@pytest.mark.parametrize(
    "saved",
    [
        PEOPLE.encode("utf-8-sig"),
        PEOPLE.replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
        PEOPLE.replace(",", "\t").encode("utf-16"),
        f"sep=,\rStaff, 2027\r\r{PEOPLE.replace('user', ' USER ')},,\n{PEOPLE}".encode(),
    ],
)
def test_the_people_file_gives_labels_however_it_was_saved(machine, bundles, saved):
    (file := machine.home / "people.csv").write_bytes(saved)
    rows = api.rollup(bundles, by="TEAM,Cost Centre", people=file, config=machine.config)
    assert rows.select("team", "cost_centre", "total_tokens").rows() == [
        ("Zürich", "7", 1000),
        ("web", None, 200),
        (None, None, 30),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,team\nerin,web", "no row has a column named user"),
        ("user,team\nerin,web\nERIN,pay", "line 3 gives erin a second team"),
        ("user,team\nerin,web,pay", "line 2 has more cells"),
        ('user,team\nerin,"web\nomar,pay', "unexpected end"),
        ("user,team,Team\n", "two columns are named team"),
        ("PK\x03\x04\0\0", "Save it as CSV"),
    ],
)
def test_an_unclear_people_file_is_named(machine, text, cause):
    (file := machine.home / "people.csv").write_text(text)
    said = machine.run("report", "--people", file, code=2).stderr
    assert str(file) in said and cause in said


def test_a_holiday_a_dead_job_and_a_lost_bundle_are_told_apart(new_machine, tmp_path, monkeypatch):
    (drop := tmp_path / "drop").mkdir()
    nights = {"holiday": (14, 7, 0), "dead": (21, 14), "lossy": (21, 0)}
    for user, ages in nights.items():
        machine = new_machine()
        machine.env["REPLAY_USER"] = user
        for age in ages:
            exported_on(machine, age, drop, monkeypatch, since=TODAY - timedelta(age + 7))
    shutil.copy(ROOT / "tests/released/format-1/plain/bundle.zip", drop)
    (drop / "notes.txt").write_text("no bundle")
    (people := tmp_path / "people.csv").write_text("user\nDead\nnewcomer\n")
    found = machine.json("inspect", drop, "--silent-for", "7d", "--people", people, code=1)
    senders = {sender["user"]: sender for sender in found["senders"]}
    gaps = {user: senders[user]["gaps"] for user in nights}
    assert gaps == {
        "holiday": [],
        "dead": [],
        "lossy": [[str(TODAY - timedelta(n)) for n in (21, 8)]],
    }
    assert [senders[user]["days_covered"] for user in nights] == [22, 15, 15]
    assert {user for user in (*nights, "newcomer") if senders[user]["overdue"]} == {
        "dead",
        "newcomer",
    }
    assert f"overdue: dead last exported on {TODAY - timedelta(14)}" in found["problems"]
    assert (len(found["bundles"]), senders[None]["version"]) == (8, None)
    assert "lossy" in machine.run("inspect", drop, "--silent-for", "7", "--where=user=L*").stdout
    assert not senders[None]["overdue"]


def test_a_damaged_bundle_counts_for_nobody(machine, bundles):
    [file] = bundles.glob("erin-*")
    file.write_bytes(file.read_bytes()[:-40])
    found = machine.json("inspect", bundles, code=1)
    assert {sender["user"] for sender in found["senders"]} == {"Omar", None}
    assert str(file) in found["problems"][0]


def test_two_machines_of_one_user_keep_both_bundles_in_a_teams_folder(new_machine, tmp_path):
    (drop := tmp_path / "drop").mkdir()
    drop.chmod(0o770)
    for number in (1, 2, 2):
        work(machine := new_machine(), number, "/src/shop", number)
        machine.run("export", "-o", drop, REPLAY_USER="../erin")
    assert [file.stat().st_mode & 0o777 for file in drop.iterdir()] == [0o640] * 2
    assert tokens_by(machine, "user", drop) == {"../erin": 3}
