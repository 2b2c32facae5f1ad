"""Streams rows over Arrow Flight. Every call needs a token.

Rows are sent as Arrow data, with only two integers to say which task attempt they are from.
"""

import contextlib
import functools
import hmac
import queue
import struct
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

import pyarrow as pa
from pyarrow import flight

from orca._arrow import batches
from orca._arrow.transport.routes import PredictRequest, UnreachableError
from orca._arrow.transport.store import Origin, RowStore
from orca.errors import DataError

_HEADER = "x-orca-token"
_ORIGIN = struct.Struct("<qq")
_CONNECT_SECONDS = 10
_CELLS = pa.schema({"place": pa.int64(), "rows": pa.large_binary()})
# This marker surrounds a DataError's text in a Flight error, so that the client can raise it again.
_OF_DATA = "<DataError>"
_CLIENT_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # Rows go to the worker, whatever http_proxy says.
    ("grpc.min_reconnect_backoff_ms", _CONNECT_SECONDS * 1000),  # In effect a connect timeout.
]


class FlightInbox:
    """Receives the rows and prediction requests that reach a worker's port under one token."""

    def __init__(self, store: RowStore) -> None:
        self.store = store
        # Yields the numbered batches that a ticket asks for, if this process holds cached rows.
        self.offer: Callable[[bytes], Iterator[tuple[int, pa.RecordBatch]]] = lambda _: iter(())
        self.failure: Exception | None = None
        self.closed = threading.Event()
        self.requests: queue.SimpleQueue[PredictRequest] = queue.SimpleQueue()

    def collect(self, winners: list[Origin]) -> None:
        """Raise if storing any rows failed. The rows themselves are already in the store."""
        if self.failure is not None:
            raise self.failure

    def next_request(self, wait: float) -> PredictRequest | None:
        """Return the next prediction request, or None if none comes within ``wait`` seconds."""
        try:
            return self.requests.get(timeout=wait)
        except queue.Empty:
            return None

    def close(self) -> None:
        """Refuse any further rows and requests."""
        self.closed.set()


class _Admission(flight.ServerMiddleware):
    def __init__(self, inbox: FlightInbox) -> None:
        self.inbox = inbox


class _Gate(flight.ServerMiddlewareFactory):
    """Checks the token in a call's headers, before any of its rows are read."""

    def __init__(self) -> None:
        self.inboxes: dict[str, FlightInbox] = {}

    def start_call(self, info: flight.CallInfo, headers: dict[str, list[str]]) -> _Admission:
        offered = str(headers.get(_HEADER, [""])[0]).encode()
        for token, inbox in self.inboxes.items():
            if hmac.compare_digest(offered, token.encode()) and not inbox.closed.is_set():
                return _Admission(inbox)
        raise flight.FlightUnauthenticatedError("This port needs the token of a running call.")


class DataPort(flight.FlightServerBase):
    """A worker's Flight server, on one address of its machine."""

    def __init__(self, host: str) -> None:
        self._gate = _Gate()
        host = f"[{host}]" if ":" in host else host
        super().__init__(f"grpc://{host}:0", middleware={"gate": self._gate})
        self.address = f"grpc://{host}:{self.port}"

    def open(self, token: str, store: RowStore) -> FlightInbox:
        """Start accepting callers that have ``token``, and return their inbox."""
        inbox = FlightInbox(store)
        live = {key: old for key, old in self._gate.inboxes.items() if not old.closed.is_set()}
        self._gate.inboxes = {**live, token: inbox}
        return inbox

    def list_actions(self, context: flight.ServerCallContext) -> list[flight.ActionType]:
        """Answer a check that the port can be reached."""
        return []

    def do_put(
        self,
        context: flight.ServerCallContext,
        descriptor: flight.FlightDescriptor,
        reader: flight.MetadataRecordBatchReader,
        writer: object,
    ) -> None:
        """Add an incoming stream of rows to the store."""
        inbox = context.get_middleware("gate").inbox
        origin = _ORIGIN.unpack(descriptor.command)
        for chunk in reader:
            if inbox.closed.is_set():
                raise flight.FlightCancelledError("The call is over.")
            try:
                inbox.store.add(origin, chunk.data)
            except Exception as error:
                inbox.failure = error
                raise flight.FlightServerError(str(error)) from None

    def do_get(self, context: flight.ServerCallContext, ticket: flight.Ticket) -> object:
        """Stream cached rows. Each batch is one binary cell, as shards may differ in schema."""

        def cells() -> Iterator[pa.RecordBatch]:
            try:
                for number, batch in offered:
                    content = batches.to_bytes(batch)
                    ends = pa.py_buffer(struct.pack("<qq", 0, content.size))
                    rows = pa.Array.from_buffers(pa.large_binary(), 1, [None, ends, content])
                    numbers = pa.py_buffer(struct.pack("<q", number))
                    place = pa.Array.from_buffers(pa.int64(), 1, [None, numbers])
                    yield pa.record_batch([place, rows], schema=_CELLS)
            except DataError as error:
                raise flight.FlightServerError(f"{_OF_DATA}{error}{_OF_DATA}") from None

        offered = context.get_middleware("gate").inbox.offer(ticket.ticket)
        return flight.GeneratorStream(_CELLS, cells())

    def do_exchange(
        self,
        context: flight.ServerCallContext,
        descriptor: object,
        reader: flight.MetadataRecordBatchReader,
        writer: flight.MetadataRecordBatchWriter,
    ) -> None:
        """Pass one batch to the worker, and its answer back."""
        inbox = context.get_middleware("gate").inbox
        answer: Future[pa.RecordBatch] = Future()
        inbox.requests.put(PredictRequest(reader.read_chunk().data, answer.set_result))
        while not (inbox.closed.is_set() or context.is_cancelled()):
            with contextlib.suppress(TimeoutError):
                batch = answer.result(timeout=0.1)
                writer.begin(batch.schema)
                writer.write_batch(batch)
                return
        raise flight.FlightCancelledError("The call is over.")


@functools.lru_cache(maxsize=1)  # Each client has a thread, which must go with its group.
def _clients(group: tuple[str, ...]) -> Callable[[str], flight.FlightClient]:
    connect = functools.partial(flight.FlightClient, generic_options=_CLIENT_OPTIONS)
    return functools.lru_cache(maxsize=32)(connect)


@contextlib.contextmanager
def _reaching(address: str) -> Iterator[None]:
    """Turn a failed Flight call to ``address`` into an UnreachableError."""
    try:
        yield
    except flight.FlightServerError as error:
        raise UnreachableError(str(error).partition(". Detail")[0]) from None
    except (flight.FlightError, OSError, pa.ArrowException) as error:
        _clients.cache_clear()  # A client that has failed refuses for a while.
        raise UnreachableError(
            f"A Spark task cannot reach the worker at {address} ({str(error)[:200]}). If the "
            "network does not allow that, pass staging_dir to init_orca_context: a folder or URL "
            "that Spark and the workers both reach."
        ) from None


class _FlightStream:
    def __init__(self, address: str, writer: flight.FlightStreamWriter) -> None:
        self._address = address
        self._writer = writer

    def write(self, batch: pa.RecordBatch) -> None:
        with _reaching(self._address):
            self._writer.write_batch(batch)

    def close(self) -> None:
        with _reaching(self._address):
            self._writer.close()


@dataclass(frozen=True)
class FlightRoute:
    """A Route over Arrow Flight. It holds the workers' addresses by rank, and one call's token."""

    addresses: list[str]
    token: str = field(repr=False)

    @property
    def workers(self) -> int:
        """How many workers there are."""
        return len(self.addresses)

    def _client(self, address: str) -> flight.FlightClient:
        return _clients(tuple(self.addresses))(address)

    def _options(self, timeout: float | None = None) -> flight.FlightCallOptions:
        headers = [(_HEADER.encode(), self.token.encode())]
        return flight.FlightCallOptions(headers=headers, timeout=timeout)

    def check(self, rank: int) -> None:
        """Raise UnreachableError unless a worker can be reached."""
        address = self.addresses[rank]
        with _reaching(address):
            self._client(address).list_actions(self._options(_CONNECT_SECONDS))

    def stream(self, rank: int, origin: Origin, number: int, schema: pa.Schema) -> _FlightStream:
        """Open a stream to a worker's store."""
        address = self.addresses[rank]
        descriptor = flight.FlightDescriptor.for_command(_ORIGIN.pack(*origin))
        with _reaching(address):
            writer, _ = self._client(address).do_put(descriptor, schema, self._options())
        return _FlightStream(address, writer)

    def fetch(self, rank: int, ticket: bytes) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yield the numbered batches that a ``WorkerCache`` process holds for a ticket."""
        address = self.addresses[rank]
        try:
            for chunk in self._client(address).do_get(flight.Ticket(ticket), self._options()):
                yield chunk.data[0][0].as_py(), batches.from_bytes(chunk.data[1][0].as_buffer())
        except (flight.FlightError, OSError, pa.ArrowException) as error:
            if _OF_DATA in str(error):
                raise DataError(str(error).split(_OF_DATA)[1]) from None
            _clients.cache_clear()
            raise UnreachableError(
                f"A worker cannot reach a WorkerCache's rows at {address} ({str(error)[:200]}). "
                "Let the workers' machines reach each other."
            ) from None

    def ask(self, rank: int, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Send a batch and wait for the worker's answer."""
        address = self.addresses[rank]
        descriptor = flight.FlightDescriptor.for_command(b"ask")
        with _reaching(address):
            writer, reader = self._client(address).do_exchange(descriptor, self._options())
            with writer:
                writer.begin(batch.schema)
                writer.write_batch(batch)
                writer.done_writing()
                return [chunk.data for chunk in reader][0]  # noqa: RUF015 (errors come at the end)
