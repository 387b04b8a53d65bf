import itertools

import pytest
from hypothesis import HealthCheck, settings

from tests.support.backend import Backend
from tests.support.machine import Machine

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start the installed program for each run")


def pytest_configure(config):
    Machine.is_warm = not config.getoption("cold")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that runs the product, all cases but the first are slow."""
    seen = set()
    for item in items:
        if item.function in seen and "new_machine" in item.fixturenames:
            item.add_marker("slow")
        seen.add(item.function)


@pytest.fixture
def new_machine(tmp_path):
    """Makes machines, each with a backend of its own unless it is given one."""
    numbers, backends = itertools.count(), []

    def make(backend=None, name=None):
        backends.append(backend or Backend())
        return Machine(tmp_path / (name or f"home{next(numbers)}"), backends[-1])

    yield make
    for backend in set(backends):
        backend.close()


@pytest.fixture
def machine(new_machine):
    return new_machine()


@pytest.fixture
def backend(machine):
    return machine.backend
