import pytest

from orca import OrcaContext
from orca.data._local import LocalXShards
from orca.data.pandas import _readers


@pytest.fixture(autouse=True)
def default_backend_afterwards():
    yield
    OrcaContext.pandas_read_backend = "spark"


@pytest.fixture
def without_spark(monkeypatch):
    """Parse on the driver, for the many cases that are about a file's form alone."""
    OrcaContext.pandas_read_backend = "pandas"
    monkeypatch.setattr(
        _readers, "_spread", lambda pieces, read: LocalXShards(list(map(read, pieces)))
    )


@pytest.fixture
def small_pieces(without_spark, monkeypatch):
    """Cut every file that can be cut."""
    monkeypatch.setattr(_readers, "_piece_bytes", lambda: 1)
