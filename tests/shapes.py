"""Small data sets in which each class is a colour, written as people keep them."""

import gzip
import struct

import numpy as np
import pydicom
from PIL import Image

COLOURS = {"blue sky": (30, 30, 220), "café": (220, 30, 30), "green": (30, 220, 30)}


def coloured(count=36, shape=(12, 16), seed=0):
    """Images and labels. Noise makes each image unlike the others."""
    labels = np.arange(count) % len(COLOURS)
    noise = np.random.default_rng(seed).integers(-25, 26, (count, *shape, 3))
    return np.uint8(np.array(list(COLOURS.values()))[labels][:, None, None] + noise), labels


def class_by_colour(images):
    return np.array([1, 2, 0])[np.asarray(images).mean((-3, -2)).argmax(-1)]


def write_folders(root, images, labels, names=tuple(COLOURS)):
    for n, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / names[label] / f"{n:03}.png")
    return root


def write_idx(path, array, gzipped=False):
    data = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    data += array.astype(np.uint8).tobytes()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(data) if gzipped else data)


def write_dicom(path, pixels, kind="MONOCHROME2", bits=12, **more):
    header = pydicom.Dataset()
    header.set_pixel_data(pixels, kind, bits)
    header.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    header.update(more)
    path.parent.mkdir(parents=True, exist_ok=True)
    header.save_as(path, enforce_file_format=True)
    return path


def assert_same_shades(deep, other):
    """Like `assert_same_data`, for data that keeps its depth beside the same in 8 bits."""
    for ours, theirs in zip(deep.splits.values(), other.splits.values(), strict=True):
        np.testing.assert_allclose(ours.images, theirs.images / 255, atol=1e-6)
        np.testing.assert_array_equal(ours.labels, theirs.labels)


def assert_same_data(a, b):
    assert a.class_names == b.class_names
    for ours, theirs in zip(a.splits.values(), b.splits.values(), strict=True):
        np.testing.assert_array_equal(ours.images, theirs.images, strict=True)
        np.testing.assert_array_equal(ours.labels, theirs.labels)
    assert a.digest == b.digest


def views(side=8):
    """Arrays for an .npz. An image's pixels give its object, azimuth / 10 and elevation."""
    grid = np.meshgrid(range(2), range(5), range(0, 360, 60), (0, 20, 40, 90), indexing="ij")
    labels, instance, azimuths, elevations = (x.ravel() for x in grid)
    colours = np.uint8(np.stack([10 * labels + instance, azimuths // 10, elevations], 1))
    images = np.broadcast_to(colours[:, None, None], (len(labels), side, side, 3))
    about = {"instance": instance, "azimuth_deg": azimuths, "elevation_deg": elevations}
    return {"images": images, "labels": labels} | about


def blobs(count=20, shape=(12, 16), classes=2, seed=0):
    """Noisy images with a square of each class but 0, whose colour tells it; and their masks."""
    rng, masks = np.random.default_rng(seed), np.zeros((count, *shape), np.uint8)
    for mask in masks:
        for value in range(1, classes):
            top, left = (rng.integers(side - 3) for side in shape)
            mask[top : top + 4, left : left + 4] = value
    colours = np.array([(30, 30, 30), *COLOURS.values()])[masks]
    return np.uint8(colours + rng.integers(-25, 26, colours.shape)), masks


def write_pairs(root, images, masks, as_picture=Image.fromarray, name="{:03}.png"):
    for n, (image, mask) in enumerate(zip(images, masks, strict=True)):
        for path, picture in [
            (root / f"images/{n:03}.png", Image.fromarray(image)),
            (root / "masks" / name.format(n), as_picture(mask)),
        ]:
            path.parent.mkdir(parents=True, exist_ok=True)
            picture.save(path)
    return root
