"""Every derivative works by default, while values and plain gradients stay on the kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import caps_jax
from caps_jax.derivatives import rematerialize
from tests.reference import relative_error

_RNG = np.random.default_rng(0)


def normal(*shape, scale=0.4):
    return np.float32(scale * _RNG.standard_normal(shape))


U, W, LOGITS = normal(8, 6, 16), normal(6, 3, 16, 4), normal(6, 3)


def layer(cls, *sizes, shape, **options):
    x = normal(8, *shape)

    def make(implementation):
        module = cls(*sizes, implementation=implementation, rngs=nnx.Rngs(0), **options)
        module.eval()
        return lambda x: jax.tree.leaves(module(x))[0]

    return make, x


def function(f):
    return lambda implementation: functools.partial(f, implementation=implementation), U


def em(u, **options):
    poses, w = u.reshape(*u.shape[:-1], 4, 4), W[..., 0].reshape(6, 3, 4, 4)
    return caps_jax.em_routing(poses, jax.nn.sigmoid(u[..., 0]), w, 2, **options)[0]


# Each has a function of a batch for a given implementation, and the batch.
SUBJECTS = {
    "dynamic": function(lambda u, **x: caps_jax.dynamic_routing(u, W * jnp.cos(u[:1].max()), **x)),
    "logits": function(lambda u, **x: caps_jax.dynamic_routing(u, W, 2, logits=u[..., :3], **x)),
    "attention": function(lambda u, **x: caps_jax.self_attention_routing(u, W, **x)),
    "em": function(em),
    "primary": layer(caps_jax.PrimaryCaps, 32, 8, 4, shape=(9, 9, 32)),
    "matrix": layer(
        caps_jax.MatrixCapsNet,
        (16, 16, 1),
        2,
        shape=(16, 16, 1),
        conv_features=4,
        primary_types=2,
        hidden_types=2,
        routing_iters=2,
    ),
    "capsnet": layer(
        caps_jax.CapsNet,
        (17, 17, 1),
        2,
        shape=(17, 17, 1),
        conv_features=32,
        primary_types=4,
        decoder=None,
    ),
}


def loss(f):
    return lambda x: jnp.sin(3 * f(x)).sum()


def along(f):
    return lambda x: jax.jvp(f, (x,), (jnp.cos(7 * x),))[1]


def penalty(f):
    return lambda x: jnp.square(jax.grad(loss(f))(x)).sum()


def halves(f):
    return lambda x: jax.vmap(f)(x.reshape(2, 4, *x.shape[1:]))


def scaled(transform):
    """A derivative with respect to two numbers, so that a whole Jacobian stays small."""
    return lambda f: lambda x: transform(loss(lambda s: f(s[0] * x + s[1])))(jnp.array([1.0, 0.1]))


DERIVATIVES = {
    "jvp": along,
    "hessian": scaled(jax.hessian),
    "gradient of a gradient": lambda f: jax.grad(penalty(f)),
    "jacrev of jacfwd": scaled(lambda f: jax.jacrev(jax.jacfwd(f))),
    "third order": lambda f: along(jax.grad(penalty(f))),
    "jvp of vmap": lambda f: along(halves(f)),
    "vmap of a second gradient": lambda f: halves(jax.grad(penalty(jax.jit(f)))),
    "hvp of checkpoint": lambda f: along(jax.grad(loss(jax.checkpoint(f)))),
    "hvp of scan": lambda f: along(jax.grad(loss(lambda x: jax.lax.map(f, x[None])))),
    "second gradient of scan": lambda f: jax.grad(penalty(lambda x: jax.lax.map(f, x[None]))),
    "jvp of a loop's invariant": lambda f: along(
        jax.grad(lambda x: jax.lax.fori_loop(0, 2, lambda _, y: jnp.sin(y + loss(f)(x)), 0.0))
    ),
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](x),
}
QUICK = ("jvp", "hessian", "gradient of a gradient")
PAIRS = [
    pytest.param(x, y, marks=() if x == "dynamic" and y in QUICK else pytest.mark.slow)
    for x in SUBJECTS
    for y in DERIVATIVES
    if x == "dynamic" or y in ("jvp", "gradient of a gradient")
]


@pytest.mark.parametrize(("subject", "derivative"), PAIRS)
def test_a_derivative_by_default_is_that_of_plain_jax(subject, derivative):
    make, x = SUBJECTS[subject]
    got, expected = (jax.jit(DERIVATIVES[derivative](make(name)))(x) for name in (None, "plain"))
    assert np.any(expected) and relative_error(got, expected) < 2e-4


@pytest.mark.slow
def test_without_jit():
    make, x = SUBJECTS["dynamic"]
    for derivative in (along, DERIVATIVES["hessian"]):
        assert (
            relative_error(derivative(make(None))(x), jax.jit(derivative(make("plain")))(x)) < 1e-4
        )


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("subject", ["dynamic", "primary"])
@pytest.mark.slow
def test_a_second_derivative_of_a_sharded_batch(subject, kind):
    make, x = SUBJECTS[subject]
    if subject == "dynamic":
        make = function(lambda u, **options: caps_jax.dynamic_routing(u, W, **options))[0]
    ours, plain = (jax.jit(along(jax.grad(loss(make(name))))) for name in (None, "plain"))
    expected, mesh = plain(x), jax.make_mesh((4,), ("rows",), (kind,))
    with jax.set_mesh(mesh):
        got = ours(jax.device_put(x, NamedSharding(mesh, PartitionSpec("rows"))))
    assert relative_error(got, expected) < 2e-4


@pytest.mark.parametrize(
    ("subject", "handler"),
    [("dynamic", "caps_"), ("em", "caps_em_grads"), ("primary", "caps_conv_multiply")],
)
@pytest.mark.parametrize(
    "gradient",
    [
        lambda f: jax.value_and_grad(loss(f)),
        lambda f: halves(jax.grad(loss(f))),
        lambda f: jax.grad(loss(halves(f))),
    ],
    ids=["grad", "vmap of grad", "grad of vmap"],
)
def test_a_plain_gradient_multiplies_only_on_the_kernel(subject, handler, gradient):
    make, x = SUBJECTS[subject]
    ours, plain = (jax.jit(gradient(make(name))).lower(x).as_text() for name in (None, "xla"))
    assert f"@{handler}" in ours
    # EM routing has one product that only moves the coordinates.
    assert ours.count("dot_general") <= (subject == "em") < plain.count("dot_general")
    assert "stablehlo.convolution" not in ours


def test_a_rematerialised_function_has_a_forward_mode():
    def f(state, x):
        return jnp.sin(state * x), 2 * state

    for derivative in (along, lambda g: along(jax.grad(loss(g)))):
        got, expected = (derivative(lambda x, g=g: g(x[0, 0], x)[0]) for g in (rematerialize(f), f))
        assert relative_error(got(U[0]), expected(U[0])) < 1e-6
