"""The data of the saved runs. It is plain arithmetic, so that it is the same for ever."""

import struct

import numpy as np
import tifffile
from PIL import ExifTags, Image

LABELS = np.arange(30) % 3
_N, _Y, _X = np.indices((30, 8, 8))
GREY = np.uint8(60 * LABELS[_N] + (_N * 7 + _Y * _Y * 3 + _X * (_N + 1) * 5) % 101)
COLOUR = np.stack([GREY, GREY[:, ::-1], 255 - GREY], -1)

# A user's own code. Saved runs hold a digest of this very text.
PARTS = """\
from flax import nnx

import caps_jax


def routing(votes, iters, slope=1.0):
    return caps_jax.squash(slope * votes.mean(1))


class Sharper(caps_jax.RoutingRule):
    gain = 4.0

    def next_guide(self, guide, sums):
        return guide + self.gain * self.output(sums)


class Stem(nnx.Module):
    def __init__(self, image_shape, *, rngs, width=3, kernel_size=(3, 3)):
        self.conv = nnx.Conv(image_shape[2], width, kernel_size, 4, rngs=rngs)
        self.dropout = nnx.Dropout(0.0, rngs=rngs)

    def __call__(self, images):
        return self.dropout(nnx.tanh(self.conv(images)))


class Rows(nnx.Module):
    def __init__(self, image_shape, num_classes, *, rngs, dim=4, routing_iters=3):
        self.embed = nnx.Linear(image_shape[1], dim, rngs=rngs)
        self.classes = caps_jax.DenseCaps(8, dim, num_classes, 2, iters=routing_iters, rngs=rngs)

    def __call__(self, images):
        return caps_jax.capsule_length(self.classes(self.embed(images[..., 0])))
"""

# More of it, in a file that imports another.
MORE_PARTS = """\
import jax.numpy as jnp
from flax import nnx

from parts import routing


class Gated(nnx.Module):
    def __init__(self, num_children, num_parents, in_dim, out_dim, *, rngs, sharpness=1.0):
        self.gate = nnx.Linear(in_dim, num_parents, rngs=rngs)
        self.sharpness = sharpness

    def __call__(self, votes, iters, children, ops):
        couplings = ops.softmax(self.sharpness * self.gate(children))
        return routing(couplings[..., None] * votes, iters, slope=20.0)


def loss(output, targets, power=2.0):
    return (jnp.abs(output.lengths - targets) ** power).sum(-1)
"""
SERIES = np.sin(np.arange(20) * (1 + LABELS[:, None]) / 3 + np.arange(30)[:, None]) * 40 + 100
BANDS = np.uint16(np.stack([GREY, GREY[:, ::-1], 255 - GREY, GREY // 2, GREY // 3], -1)) * 9


def _folders(root, images, suffix=".png", rows=range(30), **options):
    for n in rows:
        (folder := root / "abc"[LABELS[n]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[n]).save(folder / f"{n:02}{suffix}", **options)


def write(root):
    (root / "parts.py").write_text(PARTS)
    np.savez(root / "arrays.npz", images=GREY, labels=LABELS)
    _folders(root / "photos", COLOUR)
    _folders(root / "fewer", COLOUR, rows=range(27))
    _folders(root / "scans", np.uint16(GREY) * 16)
    speck = GREY[..., None].repeat(3, 3)
    speck[4, 0, 0] = 255, 0, 0
    _folders(root / "speck", speck)
    _folders(root / "scenes/seg_train", COLOUR, rows=range(21))
    _folders(root / "scenes/seg_test", COLOUR, rows=range(21, 30))
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    _folders(root / "turned", GREY[:, :6], ".tif", exif=turned)
    (root / "emnist").mkdir()
    for name, x in {"images-idx3": GREY, "labels-idx1": np.uint8(LABELS)}.items():
        header = struct.pack(f">HBB{x.ndim}I", 0, 8, x.ndim, *x.shape)
        (root / f"emnist/emnist-digits-train-{name}-ubyte").write_bytes(header + x.tobytes())
    rows = (f"photos/{'abc'[x]}/{n:02}.png,{'abc'[x]},p{n // 3}\n" for n, x in enumerate(LABELS))
    (root / "listed.csv").write_text("path,label,group\n" + "".join(rows))
    for name, x in {"images": GREY, "masks": np.uint8([0, 1, 2, 255])[GREY // 64]}.items():
        (root / "pairs" / name).mkdir(parents=True)
        for n, image in enumerate(x):
            Image.fromarray(image).save(root / f"pairs/{name}/{n:02}.png")
    (root / "more_parts.py").write_text(MORE_PARTS)
    np.savez(root / "series.npz", images=np.float32(SERIES), labels=LABELS)
    for n, (image, label) in enumerate(zip(BANDS, LABELS, strict=True)):
        (folder := root / "bands" / "abc"[label]).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(folder / f"{n:02}.tif", image, planarconfig="contig")
    np.savez(root / "floats.npz", images=np.float32(GREY) / 256, labels=LABELS + 1)
    for name, x in {"images": GREY, "masks": np.uint8(GREY > 150) * 255}.items():
        (root / "tiles" / name).mkdir(parents=True)
        for n, image in enumerate(x):
            Image.fromarray(np.tile(image, (1, 2))[:, : 8 + n % 5]).save(
                root / f"tiles/{name}/{n:02}.png"
            )
