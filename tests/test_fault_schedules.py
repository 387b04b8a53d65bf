"""Seeded mixes of every fault, with kills and a lost ledger. FAULT_SCHEDULES sets how many."""

import os
import random
import shutil
import signal
import time
from collections import Counter

import pytest

from replay import api
from tests.support import backend as faults
from tests.support.backend import by_id, status, stored_late, stored_then, total
from tests.support.link import Link
from tests.support.sessions import DAY, START, Session

UNCERTAIN = [*map(status, (408, 500, 502, 504)), faults.hang_up, faults.cut_off, faults.drip]
FAULTS = [
    *UNCERTAIN,
    *map(stored_then, UNCERTAIN),
    stored_late(0.2, status(504)),
    stored_late(0.2, faults.hang_up),
    *map(status, (400, 401, 413, 429, 503)),
    status(503, Retry_After=0),
    status(302, Location="/login"),
    faults.portal,
]
READ_FAULTS = [
    status(400, b'{"message": "error fetching spans"}'),
    status(429, Retry_After=0),
    status(503),
    faults.cut_off,
]
SIGNALS = [signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGHUP]


class Schedule:
    """Three bad nights, on which sessions grow and are forked."""

    def __init__(self, seed, machine, link):
        self.rng = rng = random.Random(seed)
        self.machine, self.backend, self.running = machine, machine.backend, None
        self.is_read, self.dropped = rng.random() < 0.7, set()
        machine.reading_back().env["FI_OTLP_TIMEOUT_MS"] = "1000"
        self.backend.delete_project("test")
        if not self.is_read:
            del machine.env["FI_BASE_URL"]
        self.backend.flush_after, self.backend.views.version = 0.1, rng.choice(["august", "newer"])
        self.backend.throttle = (8, 1) if rng.random() < 0.2 else None
        self.projects = ["trial", "prod"][: 1 + (rng.random() < 0.25)]
        if rng.random() < 0.3:
            machine.env["http_proxy"] = link.url
        self.sessions = [
            Session(n, START - n * DAY).prompt(n) for n in rng.sample(range(1, 300), 4)
        ]
        if (shape := rng.random()) < 0.15:
            for _ in range(110):  # enough days for an unpaced upload to be dropped
                self.sessions[0].wait(DAY).user().reply(rng.randrange(1, 999))
        elif shape < 0.35:
            for _ in range(180):  # over 1,000 spans
                self.sessions[0].prompt(rng.randrange(1, 999))

    def kill(self, handler, spans):
        self.running.send_signal(self.rng.choice(SIGNALS))

    def drop(self, handler, spans):
        """Only once for any span: one that is dropped twice is told, and left to a person."""
        ids = {span["id"] for span in spans}
        if len(ids) > 1 and self.dropped.isdisjoint(ids):
            self.dropped |= ids
            return self.rng.choice([faults.swallow, faults.partial])(handler, spans)
        return False

    def sometimes(self, chance, choices):
        return lambda *request: self.rng.random() < chance and self.rng.choice(choices)(*request)

    def bad_night(self, night):
        rng, machine = self.rng, self.machine
        grown = rng.choice(self.sessions)
        self.sessions.append(grown.fork(1000 + night).prompt(rng.randrange(1, 999)))
        grown.wait(DAY).prompt(rng.randrange(1, 999))
        for session in self.sessions:
            session.write(machine.sessions)
        project = rng.choice(self.projects)
        self.running = machine.start("upload", "--retry-for", "2", FI_PROJECT_NAME=project)
        if rng.random() < 0.2:
            time.sleep(rng.uniform(0.2, 1.5))
            self.running.kill()
        _, told = self.running.communicate(timeout=150)
        assert "Traceback" not in told, told
        assert self.running.returncode in (0, 1, 75, 130, *(-number for number in SIGNALS)), told
        if self.is_read and (loss := rng.random()) < 0.3:
            time.sleep(1.5)  # nothing is lost in the seconds in which spans are on their way
            if loss < 0.22:
                shutil.rmtree(machine.data / "ledgers", ignore_errors=True)
            elif project in self.backend.projects:
                self.backend.delete_project(project)


@pytest.mark.parametrize("seed", range(int(os.environ.get("FAULT_SCHEDULES", 6))))
def test_nothing_is_lost_and_nothing_is_doubled_where_the_backend_is_read(machine, backend, seed):
    with Link(backend, buffers=True) as link:
        schedule = Schedule(seed, machine, link)
        choices = [*FAULTS, *[schedule.kill] * 3]
        if schedule.is_read:
            choices += [stored_then(status(503)), *[schedule.drop] * 3]
        backend.fault = schedule.sometimes(0.25, choices)
        backend.read_fault = schedule.sometimes(0.1, READ_FAULTS)
        link.loses_reply = lambda: schedule.rng.random() < 0.1
        for night in range(3):
            schedule.bad_night(night)

        backend.fault, backend.read_fault, link.loses_reply = None, None, lambda: False
        machine.env["FI_OTLP_TIMEOUT_MS"] = "20000"
        report = api.rollup(config=machine.config)
        expected = api.spans(config=machine.config)
        for project in schedule.projects:
            machine.env["FI_PROJECT_NAME"] = project
            result = machine.upload(code=0 if schedule.is_read else None)
            time.sleep(0.3)
            copies = Counter(span["id"] for span in backend.spans_of(project) if span["parent"])
            assert max(copies.values(), default=0) <= (1 if schedule.is_read else 2)
            if result["set_aside"]:
                machine.upload("--set-aside", "resend")
                time.sleep(0.2)
            spans = by_id(backend.spans_of(project)).values()
            assert {span["id"] for span in spans} == set(expected["span_id"])
            assert total(spans, "gen_ai.usage.total_tokens") == report["total_tokens"].sum()
            assert total(spans, "gen_ai.cost.total") == pytest.approx(
                report["cost"].sum(), abs=1e-9
            )
