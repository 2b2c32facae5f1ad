"""An export and a checkpoint hold a layer's attributes as training left them."""

import numpy as np
import pytest
from torch import nn

import orca
from tests.support import estimator, predictions, regression


class Annealed(nn.Linear):
    def __init__(self, holder):
        super().__init__(4, 1)
        self.holder = holder
        self.scale = HOLDERS[holder][0](1.0)

    def forward(self, x):
        hold, read = HOLDERS[self.holder]
        if self.training:
            self.scale = hold(max(read(self.scale) * 0.9, 0.25))
        return super().forward(x) / float(read(self.scale))


HOLDERS = {
    "numpy scalar": (np.float32, float),
    "array": (lambda value: np.array([value]), lambda held: held[0]),
    "list": (lambda value: [value], lambda held: held[0]),
    "dict": (lambda value: {"now": (value,)}, lambda held: held["now"][0]),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_attribute_that_training_changed_is_kept(holder, tmp_path):
    data = regression(64)
    est = estimator(model=lambda config: Annealed(holder))
    est.fit(data, batch_size=16)
    expected = predictions(est.predict(data))
    assert HOLDERS[holder][1](est.get_model().scale) == pytest.approx(0.9**4)

    rows = [{"x": each} for each in data["x"]]
    served = orca.load_model(est.export(tmp_path / "export")).predict(rows)
    np.testing.assert_allclose(np.hstack(served["prediction"]), expected.ravel(), atol=1e-5)
    other = estimator(model=lambda config: Annealed(holder))
    other.load(est.save(tmp_path / "model.ckpt"))
    np.testing.assert_allclose(predictions(other.predict(data)), expected, atol=1e-5)
