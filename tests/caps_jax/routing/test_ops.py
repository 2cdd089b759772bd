"""`ops.agreement` and `ops.weighted_sum` on the kernels: values, derivatives and the program."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from caps_jax import ConvCaps, DenseCaps, SharedConvCaps, squash
from caps_jax.kernels import pairs, table
from caps_jax.kernels.gpu import launch
from caps_jax.kernels.layout import Problem, Sizes
from caps_jax.layers.matrix import ConvMatrixCaps
from caps_jax.racing.layer import Layer, routing_fn, with_gradients
from caps_jax.routing.resolved import Request
from caps_jax.routing.table import resolve_routing
from tests import emulator
from tests.caps_jax.routing.test_em import assert_all_close
from tests.caps_jax.test_derivatives import DERIVATIVES, QUICK
from tests.reference import relative_error

# What a program calls if it runs in each way.
KERNELS = {"cpu:cached": "caps_agreement", "cpu:projected": "caps_contract", "gpu": emulator.TARGET}


def draw(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [np.float32(0.4 * rng.standard_normal(shape)) for shape in shapes]


def route(routing, way, u, w, iters=3, mask=None):
    return resolve_routing(routing).parents(Request(u, w, iters, mask, implementation=way))


def on_ops(votes, iters, ops, gain=1.0):
    couplings, logits = ops.softmax(), 0
    for _ in range(iters):
        parents = squash(ops.weighted_sum(couplings))
        logits += gain * ops.agreement(parents)
        couplings = ops.softmax(logits)
    return parents


def on_votes(votes, iters, gain=1.0):
    logits = jnp.zeros_like(votes[..., 0])
    for _ in range(iters):
        parents = squash((jax.nn.softmax(logits)[..., None] * votes).sum(1))
        logits += gain * (votes * parents[:, None]).sum(3)
    return parents


def in_a_loop(votes, iters, ops):
    def iterate(_, carry):
        logits = carry[0] + ops.agreement(carry[1])
        return logits, squash(ops.weighted_sum(ops.softmax(logits)))

    start = jnp.zeros_like(votes[..., 0]), squash(ops.weighted_sum(ops.softmax()))
    return lax.fori_loop(1, iters, iterate, start)[1]


def in_a_checkpoint(votes, iters, ops):
    return jax.checkpoint(lambda: on_ops(votes, iters, ops))()


def lowered(function, *args):
    return jax.jit(function).lower(*args).as_text()


def largest_array(text):
    shapes = re.findall(r"tensor<((?:\d+x)+)", text)
    return max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)


def in_float64(function, *args):
    with jax.enable_x64():
        return jax.device_get(jax.jit(function)(*(np.float64(x) for x in args)))


def check_halves(way, seed, repeats=lambda: [None]):
    """Takes two sums of each kind, and compares them and all their gradients with NumPy's."""
    rng = np.random.default_rng(seed)
    limits = [rng.choice([5, 40]), rng.choice([1, 6]), rng.choice([3, 75]), 19, 20, 37]
    rows, positions, types, parents, in_dim, out_dim = (int(rng.integers(n)) + 1 for n in limits)
    children = positions * types
    u, w = draw((rows, children, in_dim), (types, parents, in_dim, out_dim), seed=seed)
    f, da = draw(*[(2, rows, children, parents)] * 2, seed=seed + 1)
    p, ds = draw(*[(2, rows, parents, out_dim)] * 2, seed=seed + 2)
    mask = rng.random((rows, children)) < (0.7 if seed % 2 else 1)

    def halves(u, w, f, p):
        results = []

        def routing(votes, iters, ops):
            results.append(jnp.stack([ops.agreement(x) for x in p]))
            results.append(jnp.stack([ops.weighted_sum(x) for x in f]))
            return p[0]

        route(routing, way, u, w, mask=mask)
        return tuple(results)

    def run(*inputs):
        results, pull_back = jax.vjp(halves, *inputs)
        return *results, *pull_back((da, ds))

    present, matrices = np.float64(u) * mask[..., None], np.float64(w)[np.arange(children) % types]
    votes = np.einsum("bid,ijdo->bijo", present, matrices)
    dvotes = np.einsum("kbij,kbjo->bijo", np.float64([*da, *f]), np.float64([*p, *ds]))
    a, df = (np.einsum("bijo,kbjo->kbij", votes, x) for x in (p, ds))
    s, dp = (np.einsum("bijo,kbij->kbjo", votes, x) for x in (f, da))
    du = np.einsum("bijo,ijdo->bid", dvotes, matrices) * mask[..., None]
    dw = np.einsum("bid,bijo->ijdo", present, dvotes).reshape(positions, *w.shape).sum(0)
    program = jax.jit(run).lower(u, w, f, p)
    assert way == "xla" or f"@{KERNELS[way]}" in program.as_text()
    assert ("dot_general" in program.as_text()) == (way == "xla")
    compiled = program.compile()
    for _ in repeats():
        assert_all_close(compiled(u, w, f, p), [a, s, du, dw, df, dp], 3e-6)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("way", ["cpu:cached", "cpu:projected", "xla"])
def test_the_sums_match_float64(way, seed, each_vector_width):
    check_halves(way, seed, each_vector_width)


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3, 6))])
def test_the_sums_match_float64_on_the_emulated_gpu(seed, interpreted):
    check_halves("gpu", seed)


@pytest.mark.parametrize(
    ("routing", "iters", "passes"),
    [(on_ops, 3, 1), (on_ops, 7, 2), (in_a_loop, 3, 3), (in_a_checkpoint, 2, 3)],
)
def test_calls_share_a_pass_for_the_gradients_unless_they_are_transformed(routing, iters, passes):
    args = draw((5, 6, 4), (3, 3, 4, 5), (5, 3, 5))
    ours = with_gradients(functools.partial(route, routing, "cpu:cached", iters=iters))
    theirs = with_gradients(functools.partial(route, on_votes, None, iters=iters))
    compiled = jax.jit(ours).lower(*args).compile()
    assert_all_close(compiled(*args), in_float64(theirs, *args), 1e-5)
    assert compiled.as_text().count('target="caps_route_input_grads"') == passes


LAYERS = {
    "dense": (functools.partial(DenseCaps, 6, 4, 3, 5), (2, 3, 6, 4)),
    "shared matrices": (functools.partial(DenseCaps, 6, 4, 3, 5, num_types=2), (3, 10, 4)),
    "convolution": (functools.partial(ConvCaps, 2, 4, 3, 5, padding="SAME"), (2, 4, 3, 2, 4)),
    "shared convolution": (functools.partial(SharedConvCaps, 3, 4, 2, 5), (2, 4, 3, 3, 4)),
}


def layer_with_gradients(make, **options):
    """Returns a function of the children and the parameters, and the parameters."""
    graph, state = nnx.split(make(**options, rngs=nnx.Rngs(0)))
    parameters, tree = jax.tree.flatten(state)

    def run(*inputs):
        def parents(u, *parameters):
            return nnx.merge(graph, jax.tree.unflatten(tree, parameters))(u)

        v, pull_back = jax.vjp(parents, *inputs)
        return v, *pull_back(jnp.cos(jnp.arange(v.size)).reshape(v.shape).astype(v.dtype))

    return run, parameters


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 3e-2)])
@pytest.mark.parametrize("way", ["cpu:cached", "cpu:projected"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches_float64(name, way, dtype, tolerance):
    make, shape = LAYERS[name]
    ours, parameters = layer_with_gradients(make, routing=on_ops, implementation=way, dtype=dtype)
    theirs, _ = layer_with_gradients(make, routing=on_votes, implementation="plain")
    args = *draw(shape), *parameters
    assert f"@{KERNELS[way]}" in lowered(ours, *args)
    results = jax.jit(ours)(*args)
    assert results[0].dtype == dtype
    assert_all_close(results, in_float64(theirs, *args), tolerance)


def test_matrix_capsules_take_the_agreement_on_their_kernel():
    def routing(votes, iters, ops):
        poses = on_ops(votes, iters, ops)
        return poses, jnp.ones_like(poses[..., 0])

    def gradient(way):
        layer = ConvMatrixCaps(2, 3, 1, routing=routing, implementation=way, rngs=nnx.Rngs(0))
        return jax.grad(lambda u, m: jnp.sin(m((u, a))[0]).sum(), (0, 1)), layer

    u, a = draw((2, 4, 4, 2, 16), (2, 4, 4, 2))
    (ours, layer), (theirs, plain) = gradient("cpu"), gradient("plain")
    text = jax.jit(ours).lower(u, layer).compile().as_text()
    assert "caps_em_scores" in text and " dot(" not in text
    results = jax.tree.leaves(jax.jit(ours)(u, layer))
    assert_all_close(results, jax.tree.leaves(jax.jit(theirs)(u, plain)), 1e-5)


def shapes_of(layer):
    return [jax.ShapeDtypeStruct(shape, "float32") for shape in layer.shapes]


@pytest.mark.parametrize("routing", [on_ops, in_a_loop, "max_min", "self_routing"])
@pytest.mark.parametrize(("types", "way"), [(1152, "cpu:cached"), (1, "cpu:projected")])
def test_by_default_the_papers_layer_never_stores_its_votes(routing, types, way):
    layer = Layer(routing=routing, types=types)
    ours, stored = (
        lowered(with_gradients(routing_fn(layer, name)), *shapes_of(layer))
        for name in (None, "xla")
    )
    assert f"@{KERNELS[way]}" in ours and "@caps_" not in stored
    assert (
        largest_array(ours) < layer.sizes.votes / 4 and largest_array(stored) == layer.sizes.votes
    )


def test_the_papers_layer_takes_a_third_of_the_memory():
    def scratch_bytes(name):
        function = jax.jit(with_gradients(routing_fn(Layer(routing=on_ops), name)))
        return function.lower(*shapes_of(Layer())).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(None) < min(scratch_bytes("xla") / 3, 4 * Layer().sizes.votes)


def test_the_papers_layer_lowers_to_the_kernel_on_a_gpu(monkeypatch):
    monkeypatch.setattr(launch, "_load_nvrtc", lambda: None)
    monkeypatch.setattr(launch, "to_ptx", lambda source: "// PTX")
    layer = Layer(routing=on_ops)
    traced = jax.jit(with_gradients(routing_fn(layer, None))).trace(*shapes_of(layer))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert '"route_pass"' in text and '"weights_grad"' in text
    assert "dot_general" not in text and largest_array(text) < layer.sizes.votes / 10


@pytest.mark.parametrize(
    ("sizes", "name", "dtype", "expected"),
    [
        (Layer().sizes, "cpu", "float32", "cpu:cached"),
        (Layer().sizes, "cpu:stored", "float32", None),
        (Layer().sizes, "tpu", "float32", None),
        (Layer().sizes, None, "float64", None),
        (Sizes(32, 128, 1, 8, 768, 32), None, "float32", "cpu:projected"),
        (Sizes(4, 1, 100, 10, 512, 4), "cpu", "float32", None),  # The children outweigh the votes.
        (Sizes(4, 1, 100, 10, 512, 4), "cpu:cached", "float32", "cpu:cached"),
    ],
)
def test_the_choice_of_a_kernel(sizes, name, dtype, expected):
    layout = table.choose_halves(name, Problem(sizes, 3), dtype).get("cpu")
    assert (layout and layout.name) == expected


def test_without_the_library_the_votes_are_stored(without_kernel):
    layer = Layer(routing=on_ops)
    assert "@caps_" not in lowered(routing_fn(layer, None), *shapes_of(layer)[:2])


def test_an_empty_batch_and_a_symbolic_one():
    (w,) = draw((6, 3, 4, 5))
    function = jax.jit(lambda u: route(on_ops, "cpu:cached", u, w))
    assert function(jnp.zeros((0, 6, 4))).shape == (0, 3, 5)
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 6, 4"), "float32")
    (u,) = draw((2, 6, 4))
    assert relative_error(jax.export.export(function)(batch).call(u), function(u)) < 1e-5


@pytest.mark.parametrize("way", ["cpu:cached", "xla"])
def test_the_arguments_broadcast(way):
    def routing(votes, iters, ops, is_whole):
        v, weights = jnp.arange(5.0).reshape(1, 1, 5), jnp.arange(3).reshape(1, 1, 3)
        if is_whole:
            v, weights = v + 0 * votes[:, 0], weights + 0 * votes[..., 0]
        return ops.weighted_sum(ops.agreement(v)) + ops.weighted_sum(weights)

    inputs = draw((2, 6, 4), (6, 3, 4, 5))
    small, whole = (
        jax.jit(functools.partial(route, functools.partial(routing, is_whole=x), way))(*inputs)
        for x in (False, True)
    )
    assert relative_error(small, whole) < 1e-6


U, W = draw((8, 6, 4), (6, 3, 4, 5))


def check_against_stored_votes(transform, *args, way="cpu:cached"):
    """`transform` takes the layer, as a function of u, w and the routing's gain."""

    def layer(routing, way):
        return lambda u, w, gain=1.0: route(functools.partial(routing, gain=gain), way, u, w, 2)

    ours, theirs = transform(layer(on_ops, way)), transform(layer(on_votes, "plain"))
    assert f"@{KERNELS[way]}" in lowered(ours, *args)
    results, expected = (jax.tree.leaves(jax.jit(f)(*args)) for f in (ours, theirs))
    assert all(map(np.any, expected))
    assert_all_close(results, expected, 2e-4)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in DERIVATIVES]
)
def test_every_derivative(name):
    def transform(layer):
        return DERIVATIVES[name](lambda u: layer(u, W * jnp.cos(u[:1].max())))

    check_against_stored_votes(transform, U)


@pytest.mark.slow
def test_a_second_derivative_on_the_emulated_gpu(interpreted):
    def transform(layer):
        return DERIVATIVES["gradient of a gradient"](lambda u: layer(u, W))

    check_against_stored_votes(transform, U, way="gpu")


def total(x):
    return jnp.sin(3 * x).sum()


def gradient(function, argnums=(0, 1, 2)):
    return jax.grad(lambda *args: total(function(*args)), argnums)


def over_gains(layer):
    return lambda u, w, gains: lax.map(lambda gain: layer(u, w, gain), gains)


def after_another_derivative(layer):
    """The first derivative does not reach the layer, so the loop lifts its invariants out."""

    def scaled(scale, u, w, gains):
        return lax.map(lambda gain: total(scale * layer(u, w, gain)), gains).sum()

    return gradient(functools.partial(jax.grad(scaled), 1.0))


def transposed_jvp(layer):
    def function(u, w, gains):
        def along(du):
            return jax.vmap(lambda gain: jax.jvp(lambda u: layer(u, w, gain), (u,), (du,)))(gains)

        return jax.linear_transpose(lambda du: along(du)[1], u)(along(u)[0])

    return function


# In most of these, several runs of the routing have the same u and w.
TRANSFORMS = {
    "vmap of gains": lambda f: gradient(jax.vmap(f, (None, None, 0))),
    "vmap of jit": lambda f: gradient(jax.vmap(jax.jit(f), (None, None, 0))),
    "vmap of a gradient": lambda f: jax.vmap(gradient(f), (None, None, 0)),
    "vmap of matrices": lambda f: gradient(jax.vmap(lambda u, w, x: f(u, x * w), (None, None, 0))),
    "scan": lambda f: gradient(over_gains(f)),
    "scan of a checkpoint": lambda f: gradient(over_gains(jax.checkpoint(f))),
    "scan, lifted": after_another_derivative,
    "checkpoint, lifted": lambda f: after_another_derivative(jax.checkpoint(f)),
    "jit, lifted": lambda f: after_another_derivative(jax.jit(f)),
    "only the gains": lambda f: gradient(over_gains(f), 2),
    "only the matrices": lambda f: gradient(over_gains(f), 1),
    "jacrev": lambda f: jax.jacrev(lambda u, w, gains: f(u, w, gains[0])[0, 0], (0, 1)),
    "transposed jvp": transposed_jvp,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_shared_gradient_is_right_under(name):
    check_against_stored_votes(TRANSFORMS[name], U, W, np.float32([0.5, 1, 2, 3]))


def test_a_slot_that_gets_two_pairs_gives_nan():
    def twice(u):
        (slot,) = pairs.slots(lambda u, w, f, p: (u * p[0].sum(), w, None), u, W, 1)
        arguments = (lambda u, w, f: jnp.ones((8, 3, 5))), True, u, W, jnp.ones((8, 6, 3)), slot
        return (pairs.call_with_slot(*arguments) + pairs.call_with_slot(*arguments)).sum()

    assert np.isnan(jax.jit(jax.grad(twice))(U)).all()


def test_a_shared_gradient_is_right_if_only_the_gain_is_sharded():
    mesh, whole, split = (
        jax.make_mesh((4,), ("x",), (AxisType.Auto,)),
        PartitionSpec(),
        PartitionSpec("x"),
    )

    def transform(layer):
        specs = {"in_specs": (whole, whole, split), "out_specs": split}
        return gradient(jax.shard_map(lambda u, w, x: layer(u, w, x[0]), mesh=mesh, **specs))

    check_against_stored_votes(transform, U, W, np.float32([0.5, 1, 2, 3]))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_sharded_batch_stays_on_its_devices(kind):
    function = jax.jit(gradient(functools.partial(route, on_ops, "cpu:cached"), (0, 1)))
    expected, mesh = function(U, W), jax.make_mesh((4,), ("rows",), (kind,))
    with jax.set_mesh(mesh):
        u = jax.device_put(U, NamedSharding(mesh, PartitionSpec("rows")))
        compiled = function.lower(u, W).compile()
        assert_all_close(compiled(u, W), expected, 1e-5)
    assert "caps_agreement" in compiled.as_text() and "all-gather" not in compiled.as_text()


@pytest.mark.slow
def test_without_jit():
    function = gradient(functools.partial(route, on_ops, "cpu:cached", iters=2), (0, 1))
    assert_all_close(function(U, W), jax.jit(function)(U, W), 1e-5)
