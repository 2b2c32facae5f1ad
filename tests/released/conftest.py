import pytest

from tests.released.recordings import RELEASES, single_threaded


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(autouse=True)
def _one_thread_and_its_cluster(request):
    if request.node.get_closest_marker("cluster"):
        request.getfixturevalue("ray_cluster")
    with single_threaded():
        yield
