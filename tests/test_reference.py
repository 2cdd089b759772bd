import numpy as np
import pytest

from tests import reference


@pytest.mark.parametrize("leaky", [False, True])
def test_routing_gradients_match_finite_differences(leaky):
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=shape) for shape in [(2, 6, 3), (3, 4, 3, 5), (4, 5)]]
    dv, mask = rng.normal(size=(2, 4, 5)), rng.random((2, 6)) < 0.8
    _, *gradients = reference.routing(*inputs, dv, 3, leaky, mask)
    for n, gradient in enumerate(gradients):
        step = 1e-6 * rng.normal(size=gradient.shape)
        moved = [
            [x + sign * step if i == n else x for i, x in enumerate(inputs)] for sign in (1, -1)
        ]
        above, below = (reference.routing(*x, dv, 3, leaky, mask)[0] for x in moved)
        assert np.vdot(above - below, dv) / 2 == pytest.approx(np.vdot(gradient, step), rel=1e-6)
