import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from caps_jax.data.dataset import Batches, Split
from caps_jax.data.tiles import UNLABELLED, Ragged, Tiles, tiles_of

sides = st.tuples(st.integers(1, 70), st.integers(1, 70))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(sides, st.tuples(st.integers(1, 24), st.integers(1, 24)))
def test_each_pixel_belongs_to_one_tile_and_is_away_from_its_inner_edges(size, tile):
    owners = np.zeros(size, int)
    for x in tiles_of(size, tile):
        owners[x.owned] += 1
        for axis, part in enumerate(x.within):
            margin = tile[axis] // 8
            assert part.start >= (margin if x.corner[axis] else 0)
            assert part.stop <= tile[axis] - (margin if x.owned[axis].stop < size[axis] else 0)
    assert (owners == 1).all()


def numbered(sizes, tile):
    """Images whose pixels hold their image, row and column; and masks with one object pixel."""
    images = [np.dstack([np.full(x, n), *np.indices(x)]).astype("u1") for n, x in enumerate(sizes)]
    masks = [np.zeros(x, np.uint8) for x in sizes]
    masks[1][-1, 3] = 1
    return Split(Ragged(images, (*tile, 3), "u1"), Ragged(masks, tile, "u1"))


def test_the_labels_of_all_tiles_are_each_pixel_once():
    split = numbered([(5, 40), (30, 17)], (16, 16))
    tiles = Tiles(*split)
    images, labels = tiles.take(np.arange(tiles.size))
    found = sorted(map(tuple, images[labels != UNLABELLED]))
    assert found == sorted(tuple(x) for image in split.images for x in image.reshape(-1, 3))
    assert images[labels == 1].tolist() == [[1, 29, 3]]


def test_a_third_of_the_crops_hold_a_rare_object_and_they_follow_from_the_step():
    split = numbered([(5, 200), (200, 200), *[(100, 100)] * 20], (8, 8))
    images, labels = Batches(split, 30, 0, (8, 8)).after(0, 20)
    assert images.shape == (20, 30, 8, 8, 3)
    assert 0.28 < (labels == 1).any((2, 3)).mean() < 0.39
    assert {*map(tuple, images[labels == 1])} == {(1, 199, 3)}
    is_padding = (images[..., 0] == 0) & (np.arange(8) >= 5)[:, None]
    assert_array_equal(labels == UNLABELLED, is_padding)
    assert_array_equal(Batches(split, 30, 0, (8, 8)).after(7, 1).images[0], images[7])
