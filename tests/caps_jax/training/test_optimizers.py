import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from caps_jax.tasks.task import Hyperparameters
from caps_jax.training.optimizers import optimizer, schedule, trained_weights
from caps_jax.training.step import without_traced_settings
from tests import tiny

RATE, BETAS = 0.1, {"b1": 0.9, "b2": 0.99}
L2 = optax.add_decayed_weights(0.3)


def descend(update, state):
    """Four steps on a bowl. Returns the weights and the optimiser's state."""
    params = {"w": jnp.array([1.0, -2.0, 0.5]), "b": jnp.array(3.0)}
    state = state(params)
    for _ in range(4):
        grads = jax.tree.map(lambda x: 2 * x - 1, trained_weights(params, state))
        moves, state = update(grads, state, params)
        params = optax.apply_updates(params, moves)
    return trained_weights(params, state)


@pytest.mark.parametrize(
    ("flags", "theirs"),
    [
        ({}, optax.adam(RATE, **BETAS)),
        ({"weight_decay": 0.3}, optax.chain(L2, optax.adam(RATE, **BETAS))),
        ({"optimizer": "adamw"}, optax.adamw(RATE, **BETAS)),
        ({"optimizer": "adamw", "weight_decay": 0.3}, optax.adamw(RATE, **BETAS, weight_decay=0.3)),
        ({"optimizer": "lion"}, optax.lion(RATE)),
        (
            {"optimizer": "lion", "weight_decay": 0.3, "average": 0.5},
            optax.lion(RATE, weight_decay=0.3),
        ),
        (
            {"optimizer": "sgd", "weight_decay": 0.3, "clip_norm": 2.0},
            optax.chain(optax.clip_by_global_norm(2.0), L2, optax.sgd(RATE, 0.9)),
        ),
    ],
    ids=lambda x: str(x) if isinstance(x, dict) else "",
)
def test_with_traced_numbers_each_is_optaxs(flags, theirs):
    config = tiny.config(learning_rate=RATE, schedule="constant", warmup=0.0, **flags)

    @jax.jit
    def ours(hyper):
        made = optimizer(without_traced_settings(config), 10, hyper)
        return descend(made.update, made.init)

    expected = jax.jit(lambda: descend(theirs.update, theirs.init))()
    found = ours(Hyperparameters.of(config))
    jax.tree.map(functools.partial(assert_allclose, rtol=3e-6), found, expected)


def test_the_numbers_share_a_program():
    a, b = (tiny.config(weight_decay=x, clip_norm=x, learning_rate=x) for x in (0.1, 0.2))
    assert (
        without_traced_settings(a)
        == without_traced_settings(b)
        != without_traced_settings(tiny.config())
    )


@pytest.mark.parametrize("steps", [1, 3, 100])
@pytest.mark.parametrize("warmup", [0, 0.1, 1])
def test_every_step_has_a_rate(steps, warmup):
    shares = schedule(tiny.config(warmup=warmup), steps)(jnp.arange(steps))
    assert ((shares > 0) & (shares <= 1)).all()
    assert shares.argmax() == min(int(warmup * steps), steps - 1)


@pytest.mark.parametrize(("name", "shares"), [("exponential", [1, 0.96**2, 1e-3]), ("constant", 1)])
def test_the_schedules_that_ignore_the_length(name, shares):
    found = schedule(tiny.config(warmup=0, schedule=name), 10**6)(np.array([0, 4000, 10**6]))
    assert_allclose(found, shares, rtol=1e-5)
