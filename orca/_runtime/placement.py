"""Describes where one rank runs within its group."""

from dataclasses import dataclass, field

# The rendezvous point of the ranks: a file, or an address and a port.
Meeting = str | tuple[str, int]


@dataclass(frozen=True)
class Placement:
    """One rank's position in its group, and the resources that it may use.

    The default is a single rank in the caller's process.
    """

    rank: int = 0
    # For each rank, a name that ranks on the same host share.
    hosts: tuple[str, ...] = ("here",)
    # This rank's own address, and where it meets the others.
    address: str = "127.0.0.1"
    meeting: Meeting | None = None
    # The cores of this host, to be shared out. None leaves torch's threads alone.
    cores: int | None = None
    # The index of the GPU to use, or None for the CPU.
    gpu: int | None = None
    # Whether each rank has a core to itself, so that waiting busily takes nothing from others.
    spin: bool = False
    # Seconds that a rank waits for the others. A slow peer is no failure, so where a driver
    # watches heartbeats this is in effect unlimited.
    patience: float = 14 * 24 * 3600
    # A name for its Spark container and the bytes that Python has there, if it is in one.
    container: tuple[str, int] | None = None
    # Signs the pickles that the ranks send each other.
    secret: bytes = field(default=b"", repr=False)

    @property
    def local_rank(self) -> int:
        """This rank's number on its host."""
        return self.hosts[: self.rank].count(self.hosts[self.rank])

    @property
    def local_size(self) -> int:
        """How many ranks its host has."""
        return self.hosts.count(self.hosts[self.rank])
