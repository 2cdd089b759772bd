"""Heads are compared on equal terms."""

import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_array_equal

from caps_jax.support.errors import RunError
from caps_jax.training.planning import plan_run
from experiments.studies import digits, heads, more_objects
from tests import tiny

NETWORK = {"conv_features": 16, "primary_types": 4}


@pytest.mark.parametrize("trunk", ["paper", "deep"])
def test_they_have_one_trunk_and_as_many_weights(trunk):
    (group,) = heads.groups(heads.Settings(trunks=trunk), NETWORK, {}, heads.HEADS | heads.MAX_MIN)
    sizes = []
    for settings in group.arms.values():
        spec = plan_run(NETWORK | settings, tiny.mnist()).description.network
        model = nnx.eval_shape(lambda x=spec: x.build(nnx.Rngs(0)))
        weights = nnx.to_flat_state(nnx.state(model, nnx.Param))
        trunk_shapes = [x.shape for path, x in weights if path[0] in ("stem", "primary")]
        sizes.append((trunk_shapes, sum(x.size for _, x in weights)))
    (plain_trunk, plain), *capsules = sizes
    read_out = 160 + 160 * 10 + 10
    assert capsules == [(plain_trunk, plain - read_out)] * 4


def test_unknown_names_are_refused():
    with pytest.raises(RunError, match="--trunks must be some of paper,deep"):
        more_objects.Settings(trunks="own")
    with pytest.raises(RunError, match="--heads must be some of plain,"):
        next(heads.groups(heads.Settings(heads="em"), NETWORK, {}, heads.HEADS))


def test_a_row_has_whole_digits_of_different_classes():
    single = tiny.mnist().test.take(slice(200))
    images, labels = digits.side_by_side(single, 3, 28)
    classes = {x.tobytes(): y for x, y in zip(*single, strict=True)}
    found = [[classes[x.tobytes()] for x in np.split(image, 3, 1)] for image in images]
    assert_array_equal(np.eye(10)[found].sum(1), labels)
    assert (labels.sum(1) == 3).all()
    assert digits.side_by_side(single, 2, 16).images.shape == (200, 28, 44, 1)


def test_all_must_be_right_and_a_tie_is_wrong():
    logits = np.array([[3, 2, 1], [3, 1, 2], [3, 2, 2], [2, 3, 1]])
    assert more_objects.share_all_right(logits, np.tile([1, 1, 0], (4, 1))) == 0.5
