"""Finds the graph's data servers in ZooKeeper."""

from orca.errors import ClusterError

_TIMEOUT_SECONDS = 5


def find_services(server: str, path: str) -> dict[str, bytes]:
    """Return the name and the content of each child of ``path``."""
    try:
        from kazoo.client import KazooClient
        from kazoo.exceptions import KazooException, NoNodeError
        from kazoo.handlers.threading import KazooTimeoutError
    except ImportError:
        raise ImportError("zk_server needs the extra zookeeper: pip install kazoo") from None
    client = KazooClient(server, timeout=_TIMEOUT_SECONDS)
    try:
        client.start(_TIMEOUT_SECONDS)
        names = sorted(client.get_children(path))
        return {name: client.get(f"{path.rstrip('/')}/{name}")[0] for name in names}
    except NoNodeError:
        raise ClusterError(
            f"ZooKeeper at {server} has no {path}. Start the data servers, or correct zk_path."
        ) from None
    except (KazooException, KazooTimeoutError) as error:
        raise ClusterError(
            f"Cannot reach ZooKeeper at {server}: {error!r}. Check zk_server."
        ) from None
    finally:
        client.stop()
        client.close()
