"""The table of models agrees with their constructors."""

import re

import pytest
from flax import nnx

import caps_jax
from caps_jax.config import defaults, parts
from caps_jax.config.networks import network_spec
from caps_jax.config.recipes import MODELS, ROUTING_OPTION_DOCS, argument_names
from caps_jax.config.settings import FIELDS, NETWORK, Config
from caps_jax.layers.routed import RoutedLayer
from caps_jax.models.routing_options import RoutingOptions
from caps_jax.routing.table import ROUTINGS
from caps_jax.support.settings import keywords_of
from tests import tiny

ROUTED = ["capsnet", "efficient", "deep", "segcaps"]
PUBLIC = [name for name, x in MODELS.items() if x.network.__name__ in caps_jax.__all__]


@pytest.mark.parametrize("model", MODELS)
def test_each_argument_of_a_constructor_is_a_setting_or_an_option(model):
    recipe = MODELS[model]
    assert recipe.options.keys() <= {*argument_names(recipe.network)}
    assert {*recipe.settings} <= {*NETWORK}
    assert not recipe.options.keys() & FIELDS.keys()


@pytest.mark.parametrize("model", PUBLIC)
def test_on_mnist_the_runner_builds_what_the_constructor_does(model):
    config = defaults.resolve(defaults.choose_model({"model": model}, {}), tiny.mnist())
    runners = network_spec(config, tiny.mnist()).arguments
    layer = keywords_of(caps_jax.DenseCaps)
    own = layer | {"routing_iters": layer["iters"]} | keywords_of(MODELS[model].network)
    differences = {name: (x, own[name]) for name, x in runners.items() if x != own[name]}
    spelt_otherwise = {"dtype": ("float32", None), "precision": ("default", None)}
    recipe = {"routing": ("self_routing", "em"), "batch_norm": (True, False)}
    known = recipe if model == "matrix" else {}  # The constructor's defaults are the paper's.
    assert differences == spelt_otherwise | known


@pytest.mark.parametrize("model", ROUTED)
def test_a_network_hands_the_routing_options_to_its_layers(model):
    recipe = MODELS[model]
    assert RoutingOptions.__annotations__.keys() <= {*recipe.settings}
    options = {"routing": "dynamic", "routing_iters": 2, "leaky": True, "agreement_scale": 5.0}
    network = nnx.eval_shape(lambda: recipe.network((28, 28, 1), 3, rngs=nnx.Rngs(0), **options))
    layers = [x for _, x in nnx.iter_graph(network) if isinstance(x, RoutedLayer)]
    assert all(x.leaky and x.agreement_scale == 5 for x in layers)
    assert max(x.iters for x in layers) == 2


def test_a_layers_other_arguments_are_no_routing_options():
    with pytest.raises(TypeError, match="unexpected keyword argument 'share_parents'"):
        caps_jax.CapsNet((28, 28, 1), 3, share_parents=True, rngs=nnx.Rngs(0))


def test_a_subclass_takes_the_routing_options_only_if_it_passes_them_on():
    class Open(caps_jax.CapsNet):
        def __init__(self, image_shape, num_classes, **options):
            super().__init__(image_shape, num_classes, **options)

    class Closed(caps_jax.CapsNet):
        def __init__(self, image_shape, num_classes, *, rngs):
            super().__init__(image_shape, num_classes, rngs=rngs)

    assert {*argument_names(Open)} == {*argument_names(caps_jax.CapsNet)}
    assert argument_names(Closed) == ["image_shape", "num_classes", "rngs"]


def test_help_names_the_routings_that_take_each_option():
    def named(doc):
        return {*re.findall(r"\w+", re.search(r"--routing=[^.]*", doc)[0])} & ROUTINGS.keys()

    rules = {x for x in ROUTINGS if parts.find_routing(x).has_logits}
    for name in ("leaky", "stop_gradient", "routing_bias"):
        assert named(FIELDS[name].metadata["doc"]) == rules
    for name in ("agreement_scale", "learn_agreement_scale"):
        taking = {x for x in ROUTINGS if name not in parts.ignored_by_routing(Config(routing=x))}
        assert named(FIELDS[name].metadata["doc"]) == taking
    flags = parts.option_flags([])
    for routing in ROUTINGS:
        for name in parts.option_defaults("routing", routing):
            assert flags[name].doc.startswith(ROUTING_OPTION_DOCS[name])
            assert named(flags[name].doc) == {routing}
