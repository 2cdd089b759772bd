"""The table of models agrees with their constructors."""

import pytest

import caps_jax
from caps_jax.config import defaults
from caps_jax.config.networks import network_spec
from caps_jax.config.recipes import MODELS
from caps_jax.config.settings import FIELDS, NETWORK
from caps_jax.support.settings import keywords_of
from tests import tiny

SUPPLIED = {"image_shape", "num_classes", "multi_label", "implementation", "rngs"}
PUBLIC = [name for name, x in MODELS.items() if x.network.__name__ in caps_jax.__all__]


@pytest.mark.parametrize("model", MODELS)
def test_a_recipe_has_each_argument_of_its_constructor_once(model):
    recipe = MODELS[model]
    arguments = keywords_of(recipe.network).keys() - SUPPLIED - {"param_dtype"}
    assert sorted([*recipe.settings, *recipe.options]) == sorted(arguments)
    assert {*recipe.settings} <= {*NETWORK}
    assert not recipe.options.keys() & FIELDS.keys()


@pytest.mark.parametrize("model", PUBLIC)
def test_on_mnist_the_runner_builds_what_the_constructor_does(model):
    config = defaults.resolve(defaults.choose_model({"model": model}, {}), tiny.mnist())
    runners = network_spec(config, tiny.mnist()).arguments
    own = keywords_of(MODELS[model].network)
    differences = {name: (x, own[name]) for name, x in runners.items() if x != own[name]}
    spelt_otherwise = {"dtype": ("float32", None), "precision": ("default", None)}
    recipe = {"routing": ("self_routing", "em"), "batch_norm": (True, False)}
    known = recipe if model == "matrix" else {}  # The constructor's defaults are the paper's.
    assert differences == spelt_otherwise | known
