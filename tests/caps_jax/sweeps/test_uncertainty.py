"""Simulated sweeps, in which the truth is known, show how often a claim is false."""

import itertools

import numpy as np
import pytest
from scipy import stats

from caps_jax.sweeps import uncertainty
from caps_jax.sweeps.comparison import Comparison, best_of_each_method
from caps_jax.sweeps.results import Outcome, by_setting, ranking
from caps_jax.tasks import jackknife
from caps_jax.tasks.task import Monitor

SWEEPS = 200
# How much of a prediction's luck is its setting's, its run's and that run's on the one example.
WORLDS = {
    "identical settings": (0.0, 0.1, 1.0),
    "noise, to which each setting has its own answers": (1.0, 0.0, 0.1),
    "runs that differ by a few examples": (0.0, 0.1, 0.1),
    "some of both": (0.7, 0.1, 0.7),
}


def simulate(random, settings, seeds, examples, group_size=1, world="some of both", lead=0.0):
    """Returns a sweep's outcomes. The last setting's logits lead, and all others are equal."""
    groups = np.arange(examples) // group_size
    units = groups[-1] + 1
    of_setting, of_run, of_both = WORLDS[world]
    logits = (
        0.5 * random.standard_normal(units)
        + of_setting * random.standard_normal((settings, 1, units))
        + of_run * random.standard_normal((settings, seeds, 1))
        + of_both * random.standard_normal((settings, seeds, units))
    )
    logits[-1] += lead
    right = logits > 0  # A group's examples are all right or all wrong, which is the worst case.
    kept = jackknife.weights(examples, groups if group_size > 1 else None)[::group_size]
    replicates, scores = right @ kept / kept.sum(0), right.mean(-1)
    return [
        Outcome(
            "trial",
            {"setting": setting, "method": setting % 2, "seed": seed},
            "finished",
            dict.fromkeys(("validation_accuracy", "validation_loss", "test_accuracy"), score),
            [],
            Monitor("accuracy"),
            replicates=dict.fromkeys(("validation", "test"), replicates[setting, seed]),
        )
        for (setting, seed), score in np.ndenumerate(scores)
    ]


def ranked(outcomes):
    return Comparison.of(ranking(outcomes))


def by_method(outcomes):
    ranks = ranking(outcomes)
    return Comparison.of(best_of_each_method(ranks, "method", [0, 1]), "method", len(ranks))


def confirmed(outcomes):
    return Comparison.on_test(by_setting(outcomes), "setting")


def share_of_claims(compare, *sizes, **options):
    random = np.random.default_rng(0)
    sweeps = (compare(simulate(random, *sizes, **options)) for _ in range(SWEEPS))
    return np.mean([any(row.differs for row in sweep.rows) for sweep in sweeps])


def is_at_most_5_percent(share):
    """A true rate of 5% gives more than this in one simulation of a thousand."""
    return share * SWEEPS <= stats.binom.ppf(0.999, SWEEPS, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize(
    ("examples", "group_size"), [(50, 1), (50, 10), (50, 3), (300, 1), (5000, 200)]
)
def test_equal_settings_are_told_apart_in_at_most_one_sweep_of_twenty(examples, group_size, world):
    sizes = itertools.product((2, 8, 32), (2, 10))
    shares = [share_of_claims(ranked, *x, examples, group_size, world) for x in sizes]
    assert all(map(is_at_most_5_percent, shares)), shares
    assert np.mean(shares) <= 0.05


@pytest.mark.parametrize("compare", [ranked, by_method, confirmed])
@pytest.mark.parametrize("world", WORLDS)
def test_that_holds_for_methods_and_confirmations(compare, world):
    assert is_at_most_5_percent(share_of_claims(compare, 4, 5, 200, world=world))


@pytest.mark.slow
@pytest.mark.parametrize("world", WORLDS)
def test_that_holds_for_5000_examples(world):
    assert is_at_most_5_percent(share_of_claims(ranked, 32, 2, 5000, world=world))
    assert is_at_most_5_percent(share_of_claims(ranked, 2, 10, 5000, world=world))


def test_an_interval_over_the_seeds_alone_would_fail_these_tests(monkeypatch):
    def over_seeds(differences, *_):
        return stats.ttest_1samp(differences, 0).confidence_interval()

    monkeypatch.setattr(uncertainty, "interval", over_seeds)
    assert share_of_claims(ranked, 4, 5, 200) > 0.3


@pytest.mark.parametrize(
    ("settings", "seeds", "examples", "lead"),
    [(2, 3, 5000, 0.6), (2, 5, 5000, 0.3), (8, 5, 5000, 0.8), (2, 10, 400, 0.4)],
)
def test_a_real_lead_is_found(settings, seeds, examples, lead):
    """A lead of 0.3 in the logits is one of 11 points, where the seeds spread by 4."""
    random = np.random.default_rng(0)
    sweeps = [ranked(simulate(random, settings, seeds, examples, lead=lead)) for _ in range(40)]
    is_right = [x.rows[0].rank.settings["setting"] == settings - 1 for x in sweeps]
    assert np.mean([x.rows[1].differs for x in sweeps] & np.array(is_right)) >= 0.75


def test_without_luck_in_the_examples_it_is_a_paired_t_interval():
    differences = [0.1, 0.25, 0.3]
    for comparisons in (1, 6):
        expected = stats.ttest_1samp(differences, 0).confidence_interval(1 - 0.05 / comparisons)
        found = uncertainty.interval(differences, [np.zeros((3, 99))], comparisons)
        assert found == pytest.approx(tuple(expected))


def test_without_luck_in_the_seeds_a_claim_is_that_of_mcnemars_test():
    kept = jackknife.weights(40, None)
    for wins, losses in itertools.product(range(1, 20), range(20)):
        each = np.repeat([1.0, -1, 0], [wins, losses, 40 - wins - losses])
        low, high = uncertainty.interval(
            [each.mean()] * 3, [np.tile(each @ kept / kept.sum(0), (3, 1))], 1
        )
        p = stats.chi2.sf((wins - losses) ** 2 / (wins + losses), 1)
        assert (not low <= 0 <= high) == (p < 0.05)


def test_too_few_groups_give_no_interval():
    assert uncertainty.interval([0.1, 0.2], [np.zeros((2, 3))], 1) is None
    assert uncertainty.interval([0.1, 0.2], [np.zeros((2, 4))], 1)
    assert uncertainty.interval([0.1, 0.2], [np.zeros((2, 4))], 10) is None
