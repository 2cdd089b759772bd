"""Routings that are NNX modules: the two from papers against float64, and the interface."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import caps_jax
from caps_jax import ConvCaps, DenseCaps, SharedConvCaps
from caps_jax.layers.inspection import capsule_layers
from caps_jax.layers.matrix import ConvMatrixCaps
from caps_jax.routing.vb import VariationalBayes
from tests import reference_family
from tests.caps_jax.routing.test_em import assert_all_close, cotangents, with_gradients

LEARNT = ["em", "vb", "self_routing"]


def draw(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [np.float32(rng.normal(size=shape)) for shape in shapes]


def check(route, reference, inputs):
    dys = cotangents(route, inputs)
    expected = reference_family.with_gradients(reference, inputs, dys)
    assert_all_close(with_gradients(route, inputs, dys), expected, 3e-5)


@pytest.mark.parametrize(("iters", "dim"), [(1, 2), (3, 3), (2, 4)])
def test_vb_matches_float64(iters, dim):
    def route(u, a, w):
        layer = DenseCaps(6, 2, 3, dim, routing="vb", iters=iters, num_types=2, rngs=nnx.Rngs(0))
        layer.kernel[...] = w
        return layer((u, a))

    u, a, w = draw((5, 6, 2), (5, 6), (2, 3, 2, dim))
    check(route, functools.partial(reference_family.vb, iters=iters), [u, nnx.sigmoid(a), w / 2])


@pytest.mark.parametrize("way", ["xla", "cpu"])
@pytest.mark.parametrize("options", [{}, {"share_among_windows": True, "norm_each_entry": True}])
def test_vb_in_a_layer_of_matrices(way, options):
    def route(u, a, w):
        routing = functools.partial(VariationalBayes, **options)
        layer = ConvMatrixCaps(
            1, 2, 1, routing=routing, iters=2, implementation=way, rngs=nnx.Rngs(0)
        )
        layer.kernel[...] = w / (2 * layer.vote_spread)
        poses, activations = layer((u.reshape(*a.shape, 16), a))
        return poses.reshape(*activations.shape, 4, 4), activations

    u, a, w = draw((2, 4, 3, 1, 4, 4), (2, 4, 3, 1), (3, 3, 1, 2, 4, 4))
    inputs = [u, nnx.sigmoid(a), w / 8]
    check(
        route,
        functools.partial(reference_family.convolutional_vb, stride=1, iters=2, **options),
        inputs,
    )
    assert ("caps_em_moments" in jax.jit(route).lower(*inputs).as_text()) == (way == "cpu")


@pytest.mark.parametrize(("is_last", "types"), [(True, 6), (False, 2)])
def test_self_routing_matches_float64(is_last, types):
    def route(u, a, w, gate, gate_bias):
        options = {"routing": "self_routing", "num_types": types, "is_last": is_last}
        layer = DenseCaps(6, 2, 3, 4, **options, rngs=nnx.Rngs(0))
        layer.kernel[...] = w
        layer.algorithm.gate[...], layer.algorithm.gate_bias[...] = gate, gate_bias
        return layer((u, a))

    u, a, *rest = draw((5, 6, 2), (5, 6), (types, 3, 2, 4), (types, 2, 3), (types, 3))
    reference = functools.partial(reference_family.self_routing, is_last=is_last)
    check(route, reference, [u, nnx.sigmoid(a), *rest])


def test_self_routing_of_matrices_is_the_same_on_the_kernel_and_stores_no_votes():
    def compiled(way):
        def loss(u, a):
            options = {"routing": "self_routing", "implementation": way, "rngs": nnx.Rngs(0)}
            poses, activations = ConvMatrixCaps(4, 16, 1, **options)((u, a))
            return (poses[..., 0] ** 3 * activations).sum()

        return jax.jit(jax.grad(loss, (0, 1))).lower(u, a).compile()

    u, a = draw((4, 6, 6, 4, 16), (4, 6, 6, 4))
    a = nnx.sigmoid(a)
    kernel, xla = compiled("cpu"), compiled("xla")
    assert_all_close(kernel(u, a), xla(u, a), 1e-4)
    assert kernel.memory_analysis().temp_size_in_bytes < 4 * (4 * 16) * 36 * 16 * 16


@pytest.mark.parametrize("routing", LEARNT)
def test_padding_has_no_effect_and_silence_stays_finite(routing):
    layer = DenseCaps(4, 2, 3, 4, routing=routing, num_types=1, rngs=nnx.Rngs(0))
    (u,) = draw((3, 6, 2))
    u[2], u[:, 4:] = 0, np.nan

    @nnx.jit
    def run(layer, u, mask):
        outputs, pull_back = jax.vjp(lambda u: nnx.clone(layer)(u, mask), u)
        return *outputs, pull_back(outputs)[0][:, :4]

    padded, short = run(layer, u, np.arange(6) < 4), run(layer, u[:, :4], None)
    assert all(np.isfinite(x).all() for x in padded)
    assert_all_close(padded, short, 1e-5)


class Spy(nnx.Module):
    """Gives the first children and their activations as the parents."""

    def __init__(self, num_children, num_parents, in_dim, out_dim, *, rngs, is_last=False):
        self.about = num_children, num_parents, in_dim, out_dim, is_last

    def __call__(self, votes, iters, children, activations):
        return children[:, : votes.shape[2]], activations[:, : votes.shape[2]] / 2


def test_a_pair_reaches_the_next_layer_and_its_activations_are_the_scores():
    sizes = {"conv_features": 2, "primary_types": 2, "primary_dim": 3, "class_dim": 3}
    options = {"routing": Spy, "hidden_caps": [(5, 3), (4, 3)], "decoder": None}
    model = caps_jax.CapsNet((20, 20, 1), 2, **sizes, **options, rngs=nnx.Rngs(0))
    abouts = [x.algorithm.about for x in (*model.hidden, model.classes)]
    assert abouts == [(8, 5, 3, 3, False), (5, 4, 3, 3, False), (4, 2, 3, 3, True)]
    (images,) = draw((2, 20, 20, 1))
    output, primary = nnx.jit(lambda m: (m(images), m.primary_capsules(images)))(model)
    assert_array_equal(output.capsules, primary[:, 0, 0])
    assert_allclose(output.lengths, np.linalg.norm(primary[:, 0, 0], axis=-1) / 8, 1e-6)


def test_convolutional_layers_take_a_module():
    u, a = draw((2, 3, 3, 2, 4), (2, 3, 3, 2))
    conv = ConvCaps(2, 4, 2, 4, kernel_size=2, routing=Spy, rngs=nnx.Rngs(0))
    poses, activations = conv((u, a))
    assert_array_equal(poses, u[:, :2, :2])
    assert_array_equal(activations, a[:, :2, :2] / 2)
    shared = SharedConvCaps(2, 4, 3, 5, routing="self_routing", rngs=nnx.Rngs(0))
    assert_allclose(caps_jax.capsule_length(nnx.jit(lambda m: m(u))(shared)), 1 / 3, 1e-5)


def test_a_layer_trains_a_module_that_it_is_given():
    module = DenseCaps(6, 2, 3, 4, routing="self_routing", rngs=nnx.Rngs(0)).algorithm
    layer = DenseCaps(6, 2, 3, 4, routing=module, rngs=nnx.Rngs(0))
    gradients = nnx.jit(nnx.grad(lambda m: m(draw((5, 6, 2))[0])[1][:, 0].sum()))(layer)
    assert layer.algorithm is module
    assert np.abs(gradients["algorithm"]["gate"][...]).min() > 0


def test_the_couplings_are_those_of_ops_softmax_also_in_a_loop():
    def dynamic(votes, iters, ops):
        def iterate(_, carry):
            parents = caps_jax.squash(ops.weighted_sum(ops.softmax(carry[0])))
            return carry[0] + jnp.einsum("bijo,bjo->bij", votes, parents), parents

        return lax.fori_loop(0, iters, iterate, (0 * votes[..., 0], 0 * votes[:, 0]))[1]

    (u,) = draw((2, 3, 6, 2))
    own, rule, unknown = (
        nnx.jit(lambda m: (m(u), m.couplings(u)))(
            DenseCaps(6, 2, 3, 4, routing=x, rngs=nnx.Rngs(0))
        )
        for x in (dynamic, "dynamic", caps_jax.route_votes)
    )
    assert_all_close(own, rule, 1e-5)
    assert unknown[1] is None


def test_looking_at_the_couplings_leaves_the_batch_statistics():
    layer = DenseCaps(6, 2, 3, 4, routing="vb", rngs=nnx.Rngs(0))
    couplings = nnx.jit(lambda m: m.couplings(draw((5, 6, 2))[0]))(layer)
    assert_allclose(couplings.sum(-1), np.ones((3, 5, 6)), 1e-6)
    assert not layer.algorithm.pose_norm.mean[...].any()


class Bare(nnx.Module):
    def __init__(self, width):
        pass


@pytest.mark.parametrize(
    ("routing", "message"),
    [
        (Bare, r"must take \(num_children, num_parents, in_dim, out_dim, \*, rngs\)"),
        (lambda votes, iters: (votes.sum(1), votes.sum(1)), r"got \(5, 3, 4\) and \(5, 3, 4\)"),
        (lambda *sizes, rngs: None, "must make an NNX module"),
    ],
)
def test_refusals(routing, message):
    with pytest.raises(ValueError, match=message):
        DenseCaps(6, 2, 3, 4, routing=routing, rngs=nnx.Rngs(0))(jnp.ones((5, 6, 2)))


def test_scores_that_sum_to_one_have_their_logarithms_as_logits_and_refuse_several_labels():
    make = functools.partial(
        caps_jax.CapsNet, (17, 17, 1), 3, conv_features=2, routing="self_routing", decoder=None
    )
    output = jax.jit(lambda x: make(rngs=nnx.Rngs(0))(x))(draw((2, 17, 17, 1))[0])
    assert_allclose(output.logits, np.log(output.lengths), 1e-6)
    with pytest.raises(ValueError, match="sum to 1"):
        make(multi_label=True, rngs=nnx.Rngs(0))


def test_matrix_capsules_refuse_a_rule_for_vectors():
    with pytest.raises(ValueError, match="matrix capsules take em, vb, self_routing"):
        caps_jax.MatrixCapsNet((28, 28, 1), 2, routing="dynamic", rngs=nnx.Rngs(0))


class Sampling(nnx.Module):
    def __init__(self, num_children, num_parents, in_dim, out_dim, *, rngs):
        self.rngs = rngs.fork()

    def __call__(self, votes, iters, ops):
        return ops.weighted_sum(ops.softmax(self.rngs.normal(votes.shape[:3])))


def test_the_couplings_that_are_shown_are_those_that_were_drawn():
    layer, (u,) = DenseCaps(6, 2, 3, 4, routing=Sampling, rngs=nnx.Rngs(0)), draw((1, 6, 2))
    shown = capsule_layers(nnx.Sequential(layer), u)["layers.0"]
    votes = caps_jax.votes(u[0], layer.kernel[...])
    assert_allclose(np.einsum("ij,ijo->jo", shown.couplings[0], votes), shown.poses, atol=1e-6)


def test_couplings_within_a_checkpoint_are_not_shown():
    def routing(votes, iters, ops):
        return jax.checkpoint(lambda x: ops.weighted_sum(ops.softmax(x.sum(3))))(votes)

    layer = DenseCaps(6, 2, 3, 4, routing=routing, rngs=nnx.Rngs(0))
    assert jax.jit(layer.couplings)(jnp.ones((1, 6, 2))) is None


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
def test_the_operations_broadcast(implementation):
    def parents(is_whole):
        def routing(votes, iters, ops):
            logits = jnp.arange(3.0)
            logits = jnp.broadcast_to(logits, votes.shape[:3] if is_whole else (1, 1, 3))
            sums = ops.weighted_sum(ops.softmax(logits))
            near = ops.distances(sums, jnp.ones_like(sums if is_whole else sums[..., :1]))
            return sums + ops.weighted_sum(logits), nnx.sigmoid(-near.mean(1))

        layer = ConvMatrixCaps(
            2, 3, 1, routing=routing, implementation=implementation, rngs=nnx.Rngs(0)
        )
        return jax.jit(layer.__call__)(tuple(draw((2, 4, 4, 2, 16), (2, 4, 4, 2))))

    assert_all_close(parents(False), parents(True), 1e-6)


def test_mistakes_in_a_module_are_named():
    class Late(Sampling):
        def __init__(self, *sizes, rngs):
            self.passes = 1

    with pytest.raises(ValueError, match="must set passes on its class"):
        DenseCaps(6, 2, 3, 4, routing=Late, rngs=nnx.Rngs(0))
    layer = DenseCaps(6, 2, 3, 4, routing=lambda votes, iters, a_in: votes, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="may also name children, activations, mask, ops"):
        layer(jnp.ones((1, 6, 2)))


def test_a_function_may_name_the_mask_so_that_padding_changes_nothing():
    def mean(votes, iters, mask):
        return votes.sum(1) / mask.sum(1)[:, None, None]

    layer = caps_jax.DenseCaps(4, 3, 2, 5, num_types=1, routing=mean, rngs=nnx.Rngs(0))
    u = np.float32(np.random.default_rng(0).normal(size=(2, 6, 3)))
    assert_allclose(layer(u, mask=np.tile(np.arange(6) < 4, (2, 1))), layer(u[:, :4]), atol=1e-6)


def scaled_function(votes, iters, gain=1.0):
    return gain * votes.sum(1)


class ScaledModule(nnx.Module):
    def __init__(self, num_children, num_parents, in_dim, out_dim, *, rngs, gain=1.0):
        self.gain = gain

    def __call__(self, votes, iters):
        return self.gain * votes.sum(1)


class ScaledRule(caps_jax.RoutingRule):
    gain = 1.0

    def output(self, sums):
        return self.gain * sums


@pytest.mark.parametrize("routing", [scaled_function, ScaledModule, ScaledRule])
def test_partial_sets_an_option_of_any_kind_of_routing(routing):
    u = np.float32(np.random.default_rng(0).normal(size=(2, 4, 3)))
    plain, tripled = (
        caps_jax.DenseCaps(4, 3, 2, 5, iters=1, routing=x, rngs=nnx.Rngs(0))(u)
        for x in (routing, functools.partial(routing, gain=3.0))
    )
    assert_allclose(tripled, 3 * plain, rtol=1e-5)
