import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from caps_jax import route_votes, routing_couplings
from tests.reference import CASE_U

U, W = np.ones((3, 1), np.float32), CASE_U[:, :, None]


def test_couplings_are_a_softmax_over_parents():
    couplings = routing_couplings(U, W)
    to_parent_0 = [[0.5] * 3, [0.620650, 0.709366, 0.620650], [0.751099, 0.865752, 0.751099]]
    assert_allclose(couplings[..., 0], to_parent_0, atol=1e-6)
    assert_allclose(couplings.sum(-1), 1, atol=1e-6)


def test_leaky_couplings_drop_a_share():
    assert_allclose(routing_couplings(U, W, 1, leaky=True), np.full((1, 3, 2), 1 / 3), atol=1e-6)


def test_padding_has_no_couplings_and_no_effect():
    mask = np.array([True, True, True, False])
    u, w = np.append(U, [[np.nan]], 0), np.concatenate([W, W[:1]])
    couplings = routing_couplings(u, w, mask=mask)
    assert_allclose(couplings[:, :3], routing_couplings(U, W), atol=1e-6)
    assert_array_equal(couplings[:, 3], 0)
    padded = np.concatenate([CASE_U, np.full((1, 2, 2), np.nan, np.float32)])
    assert_allclose(route_votes(padded, mask=mask), route_votes(CASE_U), atol=1e-6)
