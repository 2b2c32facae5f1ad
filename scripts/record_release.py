"""Records what tests/released holds later releases to, from whichever orca Python imports.

To record a release other than the checkout, put a folder with only its ``orca`` on PYTHONPATH.
Files that exist are left alone, as a recording must not follow the code that it checks.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import torch

import orca
from orca.learn.pytorch import TrainingOperator

sys.path.append(str(Path(__file__).resolve().parent.parent))  # Last, so that PYTHONPATH wins.

from tests.released import parts, recordings, runs


def require_same_orca_on_workers():
    expected = Path(orca.__file__).resolve()

    class Checks(TrainingOperator):
        def setup(self, config):
            found = Path(sys.modules["orca"].__file__).resolve()
            if found != expected:
                raise RuntimeError(f"A worker imports {found}, and the driver {expected}.")

    runs.fitted(runs.estimator(2, training_operator_cls=Checks), parts.regression(4))


def record_canary(path):
    torch.save(recordings.canary(), path)


def record_runs(path):
    torch.save({name: run.function(run.workers) for name, run in runs.RUNS.items()}, path)


def main():
    print(f"Recording orca {orca.__version__} from {Path(orca.__file__).resolve().parent}")
    folder = recordings.HERE / orca.__version__
    recorders = {folder / "canary.pt": record_canary, folder / "runs.pt": record_runs}
    parts.one_thread()
    # Ray's workers import from the working directory, which may hold another orca.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        orca.init_orca_context(cores=4, master="local[2]")
        try:
            require_same_orca_on_workers()
            for path, record in recorders.items():
                if path.exists():
                    print(f"Kept {path}")
                    continue
                path.parent.mkdir(exist_ok=True)
                record(path)
                print(f"Wrote {path}")
        finally:
            orca.stop_orca_context()


if __name__ == "__main__":
    main()
