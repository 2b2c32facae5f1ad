import os
import resource
import signal
import weakref

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import flight

from orca._arrow import batches
from orca._arrow.transport import routes
from orca._arrow.transport.flight import DataPort, FlightRoute
from orca._arrow.transport.routes import UnreachableError
from orca._arrow.transport.staging import StagedInbox, StagedRoute, staging_folder
from orca._arrow.transport.store import RowStore
from orca.errors import ClusterError, DataError


def rows(start, stop):
    return pa.RecordBatch.from_pydict({"id": np.arange(start, stop)})


def ids(chunks):
    return [each for chunk in chunks for each in chunk.read().column(0).to_pylist()]


@pytest.fixture
def port():
    with DataPort("127.0.0.1") as server:
        yield server


@pytest.mark.parametrize("budget", [1 << 30, 1000])
def test_a_store_orders_by_partition_and_drops_the_attempts_that_lost(budget):
    store = RowStore(budget)
    for origin, start in ((1, 7), 20_000), ((0, 3), 99), ((0, 5), 0), ((0, 5), 10_000):
        store.add(origin, rows(start, start + 10_000))
    assert ids(store.seal([(1, 7), (0, 5)])) == list(range(30_000))
    store.close()


def test_a_spill_file_has_no_name_and_a_full_disk_is_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    store = RowStore(1000)
    store.add((0, 0), rows(0, 10_000))
    assert not os.listdir(tmp_path)
    assert os.fstat(store._file.fileno()).st_mode & 0o077 == 0
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(ClusterError, match=r"cannot be written.*TMPDIR.*worker_memory"):
            store.add((0, 0), rows(0, 1 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    store.close()


def test_an_oversized_row_is_refused(monkeypatch):
    monkeypatch.setattr(batches, "MAX_ROW_BYTES", 1000)
    with pytest.raises(DataError, match="the limit is 1,000"):
        list(batches.split(pa.RecordBatch.from_pydict({"file": [bytes(2000)]})))


@pytest.mark.parametrize("workers", [1, 3, 8, 50])
def test_a_task_feeds_a_bounded_number_of_ranks_and_all_get_fed(workers):
    dealt = [routes.ranks_for(partition, workers) for partition in range(workers)]
    assert all(len(set(ranks)) == len(ranks) <= routes.FAN_OUT for ranks in dealt)
    assert len(set(np.bincount(np.concatenate(dealt), minlength=workers))) == 1


def test_streaming_and_staging_deal_alike_however_the_batches_are_cut(port, tmp_path):
    with DataPort("127.0.0.1") as other, staging_folder(str(tmp_path), 2) as folder:
        assert os.stat(folder).st_mode & 0o077 == 0
        streamed = [each.open("token", RowStore(1 << 20)) for each in (port, other)]
        staged = [StagedInbox(folder, rank, RowStore(1 << 20)) for rank in range(2)]
        ways = [
            (FlightRoute([port.address, other.address], "token"), streamed, [rows(0, 9)]),
            (StagedRoute(folder, 2), staged, [rows(0, 3), rows(3, 3), rows(3, 9)]),
        ]
        for route, inboxes, cut in ways:
            routes.send(route, [0, 1], (0, 0), [rows(50, 60)])
            assert routes.send(route, [1, 0], (0, 1), cut) == 9
            for inbox in inboxes:
                inbox.collect([(0, 1)])
            held = [ids(inbox.store.seal([(0, 1)])) for inbox in inboxes]
            assert held == [[1, 3, 5, 7], [0, 2, 4, 6, 8]]
    assert not os.listdir(tmp_path)


def test_the_port_refuses_a_caller_without_the_token_before_reading_its_rows(port):
    inbox = port.open("right", RowStore(1 << 20))
    wrong = FlightRoute([port.address], "wrong")
    for call in (
        lambda: routes.send(wrong, [0], (0, 0), [rows(0, 5)]),
        lambda: wrong.ask(0, rows(0, 5)),
        lambda: wrong.check(0),
    ):
        with pytest.raises(UnreachableError, match="token"):
            call()
    with (
        flight.FlightClient(port.address) as client,
        pytest.raises(flight.FlightUnauthenticatedError),
    ):
        client.list_actions()
    assert inbox.store.received == 0 and inbox.next_request(0) is None
    route = FlightRoute([port.address], "right")
    assert "right" not in repr(route)
    route.check(0)
    inbox.close()
    with pytest.raises(UnreachableError):
        route.check(0)


def test_an_unreachable_worker_names_staging_dir():
    with DataPort("127.0.0.1") as gone:
        route = FlightRoute([gone.address], "token")
    with pytest.raises(UnreachableError, match="staging_dir"):
        route.check(0)


def test_a_task_keeps_no_client_and_so_no_thread_for_an_earlier_group(port):
    port.open("token", RowStore(1000))
    first = FlightRoute([port.address], "token")
    first.check(0)
    client = weakref.ref(first._client(port.address))
    assert client() is not None
    FlightRoute([port.address] * 2, "token").check(1)
    assert client() is None
