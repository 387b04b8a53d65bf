"""Seeded mixes of every fault, with kills and a lost ledger. FAULT_SCHEDULES sets how many."""

import os
import random
import shutil
import signal
import time

import pytest

from tests.support import backend as faults
from tests.support.backend import status, stored_then, total
from tests.support.sessions import DAY, START, Session

UNCERTAIN = [status(500), status(502), status(504), faults.hang_up, faults.cut_off, faults.drip]
FAULTS = [
    *UNCERTAIN,
    *map(stored_then, UNCERTAIN),
    *(status(code) for code in (400, 401, 413, 429, 503, 503)),
    status(302, Location="/login"),
    faults.portal,
    faults.partial,
    faults.swallow,
]


def once(rng, fault, chance):
    """A fault that passes: it never strikes one trace twice in a row."""
    struck = set()

    def sometimes(handler, trace):
        if trace not in struck and rng.random() < chance:
            struck.add(trace)
            return fault()(handler, trace)
        return struck.discard(trace)

    return sometimes


@pytest.mark.parametrize("seed", range(int(os.environ.get("FAULT_SCHEDULES", 4))))
def test_the_backend_ends_with_exactly_the_reports_sums(machine, backend, seed):
    rng, running = random.Random(seed), []
    machine.reading_back().env["FI_OTLP_TIMEOUT_MS"] = "1500"
    backend.flush_after = 0.2
    sessions = [Session(n, START - n * DAY).prompt(n) for n in rng.sample(range(1, 300), 5)]
    for _ in range(110 * (seed % 4 == 0)):  # enough days for an unpaced upload to be dropped
        sessions[0].wait(DAY).user().reply(rng.randrange(1, 999))

    def kill(handler, spans):
        running[-1].send_signal(rng.choice([signal.SIGKILL, signal.SIGINT]))

    def fail(handler, spans):
        return rng.random() < 0.3 and rng.choice([*FAULTS, kill, kill])(handler, spans)

    backend.fault = fail
    backend.read_fault = once(rng, lambda: rng.choice([status(400), status(503)]), 0.1)
    for night in range(3):
        grown = rng.choice(sessions)
        sessions.append(grown.fork(1000 + night).prompt(rng.randrange(1, 999)))
        grown.wait(DAY).prompt(rng.randrange(1, 999))
        for session in sessions:
            session.write(machine.sessions)
        running.append(process := machine.start("upload", "--retry-for", "2"))
        if rng.random() < 0.3:
            time.sleep(rng.uniform(0.2, 1.2))
            process.kill()
        _, told = process.communicate(timeout=120)
        assert "Traceback" not in told and process.returncode in (0, 1, 75, 130, -9, -2), told
        if rng.random() < 0.3:
            time.sleep(0.3)  # a ledger is not lost in the seconds before the backend's flush
            shutil.rmtree(machine.data / "ledgers", ignore_errors=True)

    backend.fault = None
    for _ in range(2):
        machine.upload()
    machine.json("verify", "--repair")  # for a gap whose one second sending was swallowed too
    time.sleep(0.3)
    report = machine.total()
    assert backend.tokens == report["total_tokens"]
    assert total(backend.spans, "gen_ai.cost.total") == pytest.approx(report["cost"], abs=1e-9)
    assert not backend.repeated()
