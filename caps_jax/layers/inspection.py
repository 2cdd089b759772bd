"""Records what enters and leaves each routed layer of any network."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx

from caps_jax.capsules import poses_and_activations
from caps_jax.layers.conv_caps import ConvCaps
from caps_jax.layers.routed import RoutedLayer

Path = tuple[Any, ...]


class LayerCall(NamedTuple):
    """One call of a layer: its `children` and any other arguments, and what it gave."""

    layer: Any
    children: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    parents: Any

    def couplings(self) -> Any:
        return self.layer.couplings(self.children, *self.args, **self.kwargs)


class CapsuleLayer(NamedTuple):
    """The capsules of one layer, and how they were routed.

    Attributes:
        poses: `[J, O]`, or `[H, W, J, O]` in a convolutional layer. A pose matrix is flattened.
        activations: How present each capsule is: its activation, or else its length. `[J]` or
            `[H, W, J]`.
        couplings: Each iteration's couplings from the I children, `[iters, I, J]` or
            `[iters, H, W, I, J]`. They are None for the primary capsules, and for a routing of your
            own that does not call `ops.softmax`.
    """

    poses: Any
    activations: Any
    couplings: Any


class _Recorder(nnx.Module):
    """Stands in for a layer, and reports its calls."""

    def __init__(self, layer: Any, report: Callable[[LayerCall], None]) -> None:
        self.layer, self.report = layer, report

    def __call__(self, children: Any, *args: Any, **kwargs: Any) -> Any:
        before = nnx.clone(self.layer)  # A later call of this one draws the same random numbers.
        parents = self.layer(children, *args, **kwargs)
        self.report(LayerCall(before, children, args, kwargs, parents))
        return parents

    def __getattr__(self, name: str) -> Any:
        if name == "layer" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.layer, name)


def record_calls(
    network: Any, paths: set[Path], run: Callable[[Any], Any]
) -> tuple[dict[Path, LayerCall], Any]:
    """Calls `run` on a copy of the network. Returns those layers' calls, and its result."""
    calls: dict[Path, LayerCall] = {}

    def wrap(path: Path, node: Any) -> Any:
        return _Recorder(node, lambda x: calls.update({path: x})) if path in paths else node

    result = run(nnx.recursive_map(wrap, nnx.clone(network)))
    return calls, result


def routed_paths(network: Any) -> set[Path]:
    """Returns where the network's routed layers are. A `ConvCaps` stands for the layer in it."""
    found = {path for path, x in nnx.iter_graph(network) if isinstance(x, RoutedLayer | ConvCaps)}
    return {path for path in found if path[:-1] not in found}


def capsule_layers(network: Any, images: Any) -> dict[str, CapsuleLayer]:
    """Returns "primary", the first routed layer's children, and then each routed layer by name.

    The arrays are those of the first of the images `[B, H, W, C]`.
    """
    calls, _ = record_calls(network, routed_paths(network), lambda x: x(images))
    layers: dict[str, CapsuleLayer] = {}
    for path, call in calls.items():
        if not layers:
            layers["primary"] = _of_first_image(call.children, None)
        layers[".".join(map(str, path))] = _of_first_image(call.parents, call.couplings())
    return layers


def _of_first_image(capsules: Any, couplings: Any) -> CapsuleLayer:
    poses, activations = (x[0] for x in poses_and_activations(capsules))
    return CapsuleLayer(poses, activations, jax.tree.map(lambda x: x[:, 0], couplings))
