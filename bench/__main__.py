"""Times the real commands, beside their peers, and checks their totals. Prints Markdown."""

import argparse
import json
import math
import shutil
import statistics
import sys
import time

from bench import corpus
from bench.measure import REPLAY, ROOT, SINK, WORK, Job, measure, print_table, removing
from replay import api
from replay.deliver.backends.futureagi import FutureAgi
from replay.deliver.pacing import CONNECTIONS

HOME = WORK / "home"
NODE = ROOT / ".tools/pi/node_modules/node/bin/node"
RARE_WORD = "Quetzalcoatl"
JSON = ["--format", "json"]
UPLOAD = ["upload", "--to", "otlp", "--settle", "0"]
fresh, unsent = removing(HOME), removing(HOME / "ledgers")


def corpus_of(mb, seed, shape="pi"):
    folder = WORK / f"{shape}-{mb:g}-{seed}"
    return folder / "sessions", corpus.make(folder, mb, seed, shape)


def tokens_in(truth):
    return sum(truth[kind] for kind in corpus.TOKENS)


def spans_in(truth):
    return truth["sessions"] + truth["prompts"] + 2 * truth["model_calls"] + truth["tool_calls"]


def check(report, truth):
    total = report.json()["total"]
    assert total["total_tokens"] == tokens_in(truth) and math.isclose(total["cost"], truth["cost"])
    for count in ("sessions", "prompts", "model_calls", "tool_calls", "tool_errors", "aborts"):
        assert total[count] == truth[count], (count, total[count], truth[count])


def rounded(number):
    """To two digits, as runs differ by a tenth."""
    return f"{float(f'{number:.2g}'):g}"


def cell(result):
    return f"{rounded(result.seconds)} s, {result.megabytes:.0f} MB"


def peers(args):
    sessions, truth = corpus_of(args.mb, args.seed)
    [ccusage] = ROOT.glob(".tools/ccusage/node_modules/@ccusage/*/bin/ccusage")
    ccusage.chmod(0o755)  # its npm launcher would, and is left out to time the native program
    sdk, spans = [sys.executable, "-m", "bench.sdk_upload"], WORK / "spans.pickle"
    Job([*sdk, "prepare", sessions, spans], before=fresh).run()
    alone, seeds = WORK / "alone", iter(range(10**6, 10**7))
    added = sessions / "added", alone / "sessions"

    def add_session():
        corpus.Generator(next(seeds)).session(added[0])

    def only_that_session():
        removing(alone)()
        shutil.copytree(
            max(added[0].iterdir(), key=lambda folder: folder.stat().st_mtime), added[1]
        )

    def as_generated():
        removing(HOME, *added)()

    report, upload = [REPLAY, "report", sessions, *JSON], [REPLAY, *UPLOAD, sessions]
    daily = Job([ccusage, "pi", "daily", "--offline", "--json", "--pi-path", sessions])
    jobs = {
        "first": Job(report, before=as_generated),
        "ccusage": daily,
        "ccusage again": daily,
        "day": Job(report),
        "model": Job([*report, "--by", "model"]),
        "errors": Job([*report, "--errors"]),
        "errors again": Job([*report, "--errors"]),
        "waste": Job([*report, "--waste"]),
        "list": Job([REPLAY, "list", sessions, "--top", "20", "--with-content"]),
        "search": Job([REPLAY, "list", sessions, "--grep", RARE_WORD]),
        "grep": Job(["sh", "-c", 'grep -rli "$0" "$1"; test $? = 1', RARE_WORD, sessions]),
        "upload": Job(upload, before=unsent),
        "sdk": Job([*sdk, "send", spans], runs=1),
        "idle": Job(upload),
        "one": Job(upload, before=add_session),
        "alone": Job([REPLAY, *UPLOAD, added[1]], alone / "home", only_that_session),
        "bare": Job(upload, before=as_generated),
        "content": Job([*upload, "--with-content"], before=as_generated),
        "help": Job([REPLAY, "--help"]),
        "python": Job([sys.executable, "-c", "pass"]),
    }
    found = measure(jobs, args.runs)
    found["ccusage"] = min(found["ccusage"], found["ccusage again"])  # its better of two in a row
    as_generated()
    for name in ("first", "day", "model"):
        check(found[name], truth)
    assert found["ccusage"].json()["totals"]["totalTokens"] == tokens_in(truth)
    assert {found[name].spans for name in ("upload", "sdk", "bare", "content")} == {spans_in(truth)}
    rows = [
        ("First `report`", "first", "ccusage", "ccusage"),
        ("Repeat `report`, by day", "day", "ccusage", "ccusage"),
        ("Repeat `report`, by model", "model", "ccusage", "ccusage"),
        ("First `report --errors`, after a report", "errors", "ccusage", "ccusage"),
        ("Repeat `report --errors`", "errors again", "ccusage", "ccusage"),
        ("Repeat `report --waste`", "waste", "ccusage", "ccusage"),
        ("Repeat `list`, 20 titles", "list", "ccusage", "ccusage"),
        ("`list --grep`, a rare word", "search", "`grep -rli`", "grep"),
        ("`upload` with nothing new", "idle", "ccusage", "ccusage"),
        ("`upload --to otlp` of a ready store", "upload", "OpenTelemetry SDK", "sdk"),
        ("`upload` after one new session", "one", "an empty store", "alone"),
        ("First `upload --with-content`", "content", "without content", "bare"),
        ("`replay --help`", "help", "bare Python", "python"),
    ]
    print(f"{truth['sessions']:,} sessions, {spans_in(truth):,} spans\n")
    print_table(
        ["Job", "replay", "Beside", "Its time", "Its time / ours"],
        [
            [job, cell(found[ours]), peer, cell(found[theirs]), rounded(ratio)]
            for job, ours, peer, theirs in rows
            for ratio in [found[theirs].seconds / found[ours].seconds]
        ],
    )


def every_job(sessions, truth, runs):
    bundle, outside = WORK / "bundle.zip", WORK / "outside"

    def call(code):
        start = "import sys; from replay import api; path = sys.argv[1]"
        return Job([sys.executable, "-c", f"{start}; api.{code}", sessions])

    found = measure(
        {
            "First `report`": Job([REPLAY, "report", sessions, *JSON], before=fresh),
            "Repeat `report`": Job([REPLAY, "report", sessions]),
            "`api.rollup`, repeat": call("rollup(path, by='model')"),
            "First `report --waste`": Job([REPLAY, "report", sessions, "--waste"], before=fresh),
            "Then `report --errors`": Job([REPLAY, "report", sessions, "--errors"]),
            "`api.waste`, repeat": call("waste(path, by='repo')"),
            "`list`": Job([REPLAY, "list", sessions]),
            "`api.list_sessions`, of all": call("list_sessions(path)"),
            "`list --grep`": Job([REPLAY, "list", sessions, "--grep", RARE_WORD]),
            "`report --format html`": Job([REPLAY, "report", sessions, "--format", "html"]),
            "`show last`": Job([REPLAY, "show", "last", sessions]),
            "`api.show`": call("show('last', path)"),
            "`upload`": Job([REPLAY, *UPLOAD, sessions], before=unsent),
            "`export`": Job([REPLAY, "export", sessions, "--settle", "0", "-o", bundle]),
            "`inspect` that bundle": Job([REPLAY, "inspect", bundle]),
            "`upload` of that bundle": Job([REPLAY, *UPLOAD, bundle], outside, removing(outside)),
            "First `upload --with-content`": Job(
                [REPLAY, *UPLOAD, sessions, "--with-content"], before=fresh, runs=1
            ),
        },
        runs,
    )
    check(found["First `report`"], truth)
    assert {result.spans for name, result in found.items() if "upload" in name} == {spans_in(truth)}
    return found


def print_side_by_side(columns):
    names = next(iter(columns.values()))
    print_table(["Job", *columns], [[n, *(cell(c[n]) for c in columns.values())] for n in names])


def sizes(args):
    """Pi and omp, with forks and recordings."""
    print_side_by_side(
        {
            f"{mb:,g} MB": every_job(
                *corpus_of(mb, args.seed, "mixed"), 1 if mb > 1000 else args.runs
            )
            for mb in args.sizes
        }
    )


def shapes(args):
    odd = {"One 700 MB session": (700, "one-session"), "A 50 MB line": (60, "long-line")}
    odd["50,000 tiny files"] = 188, "tiny-files"
    odd["A chain of 500 forks"] = 1000, "forks"
    found = {
        name: every_job(*corpus_of(mb, args.seed, shape), 1) for name, (mb, shape) in odd.items()
    }
    print_side_by_side(found)


def bundles(args):
    """2,000 bundles of one growing history, so that nearly every span is in many of them."""
    folder, generator = WORK / "overlapping", corpus.Generator(args.seed)
    removing(folder)()
    (drop := folder / "bundles").mkdir(parents=True)
    for day in range(20):
        generator.session(folder / "sessions", 2e6 * (day == 0))
        file = drop / f"{day}-0.zip"
        Job([REPLAY, "export", folder / "sessions", "--settle", "0", "-o", file]).run()
        for copy in range(1, 100):
            shutil.copy(file, drop / f"{day}-{copy}.zip")
    jobs = {
        "First `report`": Job([REPLAY, "report", drop, *JSON], before=fresh),
        "Repeat `report`": Job([REPLAY, "report", drop]),
        "`upload`": Job([REPLAY, *UPLOAD, drop], before=unsent),
    }
    found, truth = measure(jobs, 1), generator.totals()
    check(found["First `report`"], truth)
    assert found["`upload`"].spans == spans_in(truth)
    print_side_by_side({f"2,000 bundles of {spans_in(truth):,} distinct spans": found})


def backfill(args):
    """A first upload to Future AGI, which takes 50 ms a request here. It is not read back."""
    sessions, truth = corpus_of(args.mb, args.seed)
    keys = dict.fromkeys(("FI_API_KEY", "FI_SECRET_KEY", "FI_PROJECT_NAME"), "benchmark")
    keys["FI_OTLP_ENDPOINT"] = f"{SINK.url}/tracer/v1/traces"
    Job([REPLAY, "report", sessions], before=fresh).run()
    SINK.delay = 0.05
    job = Job([REPLAY, "upload", sessions, "--settle", "0"], before=unsent, env=keys)
    result = measure({"upload": job}, 1)["upload"]
    SINK.delay, pace = 0, FutureAgi.pace
    assert result.spans == spans_in(truth)
    days = api.rollup(sessions, tz="UTC", config=api.Config({"REPLAY_HOME": str(HOME)})).height
    floors = {
        f"{days} days, {pace.days} in {pace.seconds:g} s": (days - 1) // pace.days * pace.seconds,
        f"{truth['sessions']:,} traces, {CONNECTIONS} at once": (
            truth["sessions"] * 0.05 / CONNECTIONS
        ),
    }
    print_table(
        ["Backfill", "The floor for", "Is", "Ours / the floor"],
        [
            [cell(result), name, f"{rounded(floor)} s", rounded(result.seconds / floor)]
            for name, floor in floors.items()
        ],
    )


def nights(args):
    """A year of nightly uploads of ten new sessions, whose files are then deleted."""
    fresh()
    generator, sessions = corpus.Generator(args.seed), HOME / ".pi/agent/sessions"

    def new_day():
        removing(sessions)()
        for _ in range(10):
            generator.session(sessions)

    times = [Job([REPLAY, *UPLOAD], before=new_day).run()[0] for _ in range(365)]
    report = measure({"report": Job([REPLAY, "report", *JSON])}, args.runs)["report"]
    check(report, generator.totals())
    months = [f"{statistics.median(month):.2f} s" for month in (times[:30], times[-30:])]
    files = sum(path.is_file() for path in (HOME / "store").rglob("*"))
    print_table(["A night, first month", "Last month", "Files in the store"], [[*months, files]])


def recorder(args):
    fresh()
    Job([REPLAY, "install", "--agent", "pi"]).run()
    extension = HOME / ".pi/agent/extensions/replay-recorder.ts"
    runs, sealing = [], []
    for _ in range(args.runs):
        runs.append(json.loads(Job([NODE, "bench/recorder.mjs", extension]).run()[1]))
        began = time.perf_counter()
        while any((HOME / "recordings").glob("*.journal")):
            time.sleep(0.005)
        sealing.append(time.perf_counter() - began)
    costs = [f"{statistics.median(run[key] for run in runs):.2g} ms" for key in runs[0]]
    print_table(
        ["An event, median", "99th percentile", "At exit", "Sealing 2,000 events, detached"],
        [[*costs, f"{statistics.median(sealing):.2f} s"]],
    )


SUITES = {
    suite.__name__: suite for suite in (peers, recorder, sizes, shapes, bundles, backfill, nights)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["peers", "recorder"])
    parser.add_argument("--mb", type=float, default=1000, help="the corpus of `peers`")
    parser.add_argument("--sizes", type=float, nargs="+", default=[1, 1000, 10_000], help="in MB")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    for name in arguments.suites:
        SUITES[name](arguments)
