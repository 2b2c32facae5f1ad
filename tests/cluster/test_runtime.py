from orca._runtime.cluster.runtime import Runtime


def test_a_stop_calls_back_once_and_the_newest_first():
    runtime, calls = Runtime(), []
    runtime.on_stop(lambda: calls.append("first"))
    runtime.on_stop(lambda: calls.append("second"))
    runtime.stop()
    runtime.stop()
    assert calls == ["second", "first"]
