"""Whatever is derived names the version of its rules, so output may change only with a version."""

import hashlib
import json

import pytest

from replay import api
from replay.job import start
from replay.model import spans as table
from replay.model.versions import EVENT_RULES, SPAN_RULES
from replay.rollup.facts import facts
from tests.support.machine import ROOT, sources_in

DIGESTS = ROOT / "tests/rule_digests.json"
INPUTS = {
    f"{file.parent.parent.name}/{file.parent.name}": sources_in(file.parent)
    for file in sorted((ROOT / "tests").rglob("expected.json"))
} | {"recordings": sorted((ROOT / "tests/released/format-1").rglob("recordings/*"))}


def digest(rows):
    lines = sorted(
        json.dumps({k: v for k, v in sorted(row.items()) if v is not None}) for row in rows
    )
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:10]


def digests(paths, config):
    """Of the events, and of the spans and their sums. Ids of copies and families hold paths."""
    with start(paths, {"config": config, "with_content": True}, "send") as job:
        batches = job.store.batches(job.families(), job.policy, whole_spans=True)
        slices = (rows for batch in batches for rows in batch.events())
        events = [row for rows in slices for row in rows.drop("copy").to_dicts()]
        spans = []
        for _, rebuilt in job.over_spans(lambda spans: spans.collect()):
            spans += rebuilt.select(*table.SCHEMA, *table.IDENTITY_SCHEMA).to_dicts()
            spans += [{"sums": row[1:]} for row in facts(True, rebuilt.lazy())]
    for event in events:
        event["file"] = event["file"] and event["file"].split("/")[-1]
    return {"events": digest(events), "spans": digest(spans)}


@pytest.mark.slow
def test_output_changes_only_with_a_new_version(machine):
    """A new version, or a new input, is entered in the file, to be committed with it."""
    found = {name: digests(paths, api.Config(machine.env)) for name, paths in INPUTS.items()}
    saved, now = json.loads(DIGESTS.read_text()), {}
    for stage, version in (("events", EVENT_RULES), ("spans", SPAN_RULES)):
        known = saved.get(key := f"{stage} {version}", {})
        now[key] = {name: both[stage] for name, both in found.items()}
        changed = [name for name in known.keys() & found if known[name] != now[key][name]]
        assert not changed, (
            f"the {stage} of these changed: raise their version in model/versions.py"
        )
    if now != saved:
        DIGESTS.write_text(json.dumps(now, indent=1) + "\n")
    assert now == saved, f"{DIGESTS.name} has been brought up to date. Commit it"
