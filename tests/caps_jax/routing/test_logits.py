"""`agreement_scale`, `logits` and `parent_mask`, on every way of routing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

from caps_jax import DenseCaps, dynamic_routing, route_votes, routing_couplings, votes
from tests import reference
from tests.reference import relative_error
from tests.ways import WAYS

pytestmark = pytest.mark.usefixtures("interpreted")
every_way = pytest.mark.parametrize("way", [*WAYS, "of votes"])


def route(way, u, w, iters=3, **options):
    if way == "of votes":
        padding = jnp.isnan(u[..., :1, None])  # It must reach the routing, and not w's gradient.
        return route_votes(
            jnp.where(padding, jnp.nan, votes(jnp.nan_to_num(u), w)), iters, **options
        )
    return dynamic_routing(u, w, iters, implementation=way, **options)


def problem(matrices=4, seed=1):
    """u, w, bias, the scale, logits and dv, for five rows of six children and four parents."""
    rng = np.random.default_rng(seed)
    shapes = (5, 6, 3), (2, matrices, 3, 5), (4, 5), (), (5, 6, 4), (5, 4, 5)
    u, w, bias, _, logits, dv = (np.float32(rng.normal(size=x)) for x in shapes)
    return u, w / 4, bias / 10, np.float32(2.5), logits, dv


def assert_matches(function, inputs, expected, tolerance=1e-5):
    def run(*arguments):
        v, pull_back = jax.vjp(function, *arguments[:-1])
        return v, *pull_back(arguments[-1])

    errors = [*map(relative_error, jax.jit(run)(*inputs), expected)]
    assert np.max(errors) < tolerance, errors


@every_way
def test_the_scale_matches_float64(way):
    u, w, bias, scale, _, dv = problem()
    assert_matches(
        lambda u, w, b, x: route(way, u, w, bias=b, agreement_scale=x),
        (u, w, bias, scale, dv),
        reference.scaled_routing(u, w, bias, scale, 0, dv, 3),
    )


@every_way
@pytest.mark.parametrize(
    ("matrices", "iters", "leaky"),
    [(1, 3, False), pytest.param(4, 1, True, marks=pytest.mark.slow)],
)
def test_initial_logits_and_both_masks_match_float64(way, matrices, iters, leaky):
    u, w, bias, scale, logits, dv = inputs = problem(matrices)
    mask, parents = np.arange(6) < np.c_[[6, 5, 1, 0, 3]], np.arange(4) < np.c_[[4, 2, 1, 3, 0]]
    u[~mask], logits[~mask] = np.nan, np.nan
    given = {"leaky": leaky, "mask": mask, "parent_mask": parents}
    assert_matches(
        lambda u, w, b, x, y: route(way, u, w, iters, bias=b, agreement_scale=x, logits=y, **given),
        inputs,
        reference.scaled_routing(u, w, bias, scale, logits, dv, iters, **given),
    )


@pytest.mark.parametrize(
    "way", ["cpu:projected", "cpu:streamed", "gpu", "tpu", "xla:streamed", "xla:stored"]
)
def test_a_stopped_gradient_takes_the_last_couplings_as_constants(way):
    u, w, _, scale, logits, dv = problem(1)
    c = routing_couplings(u, w, agreement_scale=scale, logits=logits)
    assert_allclose(c[0], jax.nn.softmax(logits), rtol=1e-5)

    def fixed(u, w, scale, logits):
        sums = jnp.einsum("bij,bio->bjo", c[-1], votes(u, w)[:, :, 0])
        return sums * jnp.sqrt(n := (sums**2).sum(-1, keepdims=True)) / (1 + n)

    v, pull_back = jax.vjp(fixed, u, w, scale, logits)
    assert_matches(
        lambda u, w, x, y: route(way, u, w, agreement_scale=x, logits=y, stop_gradient=True),
        (u, w, scale, logits, dv),
        (v, *pull_back(dv)),
    )


def test_a_scale_of_zero_is_uniform_and_a_large_one_decides():
    u, w, *_ = problem()
    assert_allclose(dynamic_routing(u, w, agreement_scale=0), dynamic_routing(u, w, 1), atol=1e-6)
    assert np.median(routing_couplings(u, w, agreement_scale=1000.0)[-1].max(-1)) > 0.99


def test_masked_parents_are_as_if_they_were_not_there():
    u, w, *_ = problem()
    absent = np.where(np.arange(4) < 2, 0, -np.inf) * np.ones((6, 1))
    for given in ({"parent_mask": np.arange(4) < 2}, {"logits": absent}):
        v, c = dynamic_routing(u, w, **given), routing_couplings(u, w, **given)
        assert_allclose(v[:, :2], dynamic_routing(u, w[:, :2]), atol=1e-6)
        assert_allclose(c[..., :2], routing_couplings(u, w[:, :2]), atol=1e-6)
        assert not v[:, 2:].any() and not c[..., 2:].any()


@pytest.mark.parametrize("way", [None, "xla", "of votes"])
@pytest.mark.parametrize("logit", [-1e9, -np.inf, 1e9])
def test_a_logit_that_all_parents_share_changes_nothing(way, logit):
    (u, w, *_), present = problem(), np.arange(4) < 2
    v = route(way, u, w, logits=np.full((6, 4), logit), parent_mask=present)
    assert_allclose(v[:, :2], dynamic_routing(u, w[:, :2]), atol=1e-6)


@pytest.mark.parametrize("way", [None, "xla", "cpu:streamed"])
@pytest.mark.parametrize("name", ["logits", "parent_mask"])
def test_their_memory_is_linear_in_the_parents(way, name):
    def scratch(parents):
        given = {"logits": ((4, 64, parents), "f"), "parent_mask": ((4, parents), "?")}[name]
        shapes = ((4, 64, 8), "f"), ((64, parents, 8, 16), "f"), given
        gradient = jax.jit(jax.grad(lambda u, w, x: route(way, u, w, **{name: x}).sum(), (0, 1)))
        compiled = gradient.lower(*(jax.ShapeDtypeStruct(*x) for x in shapes)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(1000) < min(5 * scratch(250), 2**28)


@pytest.mark.parametrize("routing", ["self_attention", "inverted_attention", "uniform"])
def test_other_rules_are_unchanged_by_logits_of_zero(routing):
    layer, u = DenseCaps(6, 3, 4, 5, routing=routing, rngs=nnx.Rngs(0)), problem()[0]
    assert_allclose(layer(u, logits=np.zeros((6, 4))), layer(u), atol=1e-5)


def test_one_matrix_gives_distinct_parents_for_any_number_of_children():
    layer = DenseCaps(50, 3, 4, 5, num_types=1, share_parents=True, rngs=nnx.Rngs(0))
    u, *_, logits, _ = problem()
    assert layer.kernel.shape == (1, 1, 3, 5)
    assert_array_equal(
        layer(u, logits=logits), dynamic_routing(u, layer.kernel[...], logits=logits)
    )
    assert np.ptp(layer(u, logits=logits), axis=1).min() > 0
    with pytest.raises(ValueError, match="all parents would be the same"):
        layer(u)


def test_a_layer_learns_its_scale():
    layer = DenseCaps(6, 3, 4, 5, agreement_scale=3.0, learn_agreement_scale=True, rngs=nnx.Rngs(0))
    u, *_, dv = problem()
    gradient = nnx.grad(lambda layer: (layer(u) * dv).sum())(layer)["log_gain"][...]
    expected = reference.scaled_routing(u, layer.kernel[...], np.zeros((4, 5)), 3, 0, dv, 3)[4]
    assert gradient == pytest.approx(3 * expected, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("agreement_scale", np.ones(4)),
        ("agreement_scale", float("nan")),
        ("logits", np.zeros((5, 4, 6))),
        ("logits", np.zeros(4)),
        ("parent_mask", np.ones((5, 6), bool)),
        ("parent_mask", np.full(4, 0.5)),
    ],
)
def test_misfits_are_named(name, value):
    u, w, *_ = problem()
    for way in (None, "of votes"):
        with pytest.raises(ValueError, match=f"{name} must be"):
            route(way, u, w, **{name: value})


def test_a_function_of_the_votes_refuses_them():
    with pytest.raises(ValueError, match="has no agreement_scale"):
        DenseCaps(6, 3, 4, 5, routing="max_min", agreement_scale=2.0, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="has no logits"):
        DenseCaps(6, 3, 4, 5, routing="max_min", rngs=nnx.Rngs(0))(
            problem()[0], logits=problem()[4]
        )
