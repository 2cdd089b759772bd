import numpy as np
import pytest
from numpy.testing import assert_allclose

from caps_jax import margin_loss, reconstruction_loss, spread_loss


def test_margin_loss_applies_no_softmax():
    lengths = np.array([[0.9, 0.1, 0.1], [0.5, 0.5, 0], [0.9, 0.9, 0.1]])
    targets = np.array([[1, 0, 0], [1, 0, 0], [1, 1, 0]])
    assert_allclose(margin_loss(lengths, targets), [0, 0.24, 0], atol=1e-7)


def test_margins_and_down_weight():
    loss = margin_loss(np.array([0.5, 0.5]), np.array([1, 0]), m_plus=1, m_minus=0.2, down_weight=2)
    assert loss == pytest.approx(0.5**2 + 2 * 0.3**2)


def test_class_numbers_are_not_taken_for_targets():
    with pytest.raises(ValueError, match="multi-hot"):
        margin_loss(np.ones((3, 3)), np.arange(3))


def test_reconstruction_loss_sums_over_an_image():
    loss = reconstruction_loss(np.full((2, 28, 28, 1), 0.5), np.zeros((2, 28, 28, 1)))
    assert_allclose(0.0005 * loss, [0.098, 0.098], rtol=1e-6)


def test_images_of_another_shape_are_not_broadcast():
    with pytest.raises(ValueError, match=r"\(2, 4, 4, 1\) and \(2, 4, 4\)"):
        reconstruction_loss(np.ones((2, 4, 4, 1)), np.ones((2, 4, 4)))


def test_spread_loss():
    activations = np.array([[0.9, 0.0, 0.5], [0.3, 0.3, 0.3], [0.8, 0.7, 0.1]])
    targets = np.array([[1, 0, 0], [0, 1, 0], [1, 1, 0]])
    expected = [0.4**2, 2 * 0.8**2, 0.1**2 + 0.2**2]
    assert spread_loss(activations, targets, margin=0.8).tolist() == pytest.approx(expected, 1e-5)
