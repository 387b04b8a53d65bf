from contextlib import closing

import pytest

from tests.integration.model import Model


@pytest.fixture
def model():
    with closing(Model()) as model:
        yield model
