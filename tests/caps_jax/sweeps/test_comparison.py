"""What a sweep concludes from its trials' scores, and how the report shows it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from caps_jax.sweeps import report, tables
from caps_jax.sweeps.comparison import Comparison
from caps_jax.sweeps.results import Outcome, by_setting, ranking
from caps_jax.tasks.task import Monitor


def outcome(score, monitor="accuracy", **varied):
    scores = {"validation_loss": 1, f"validation_{monitor}": score, f"test_{monitor}": 0.123}
    status, scores, curve = ("finished", scores, [(1, score)]) if score else ("failed", {}, [])
    return Outcome("trial", varied, status, scores, curve, Monitor(monitor))


def compared(by_iters, monitor="accuracy"):
    scored = ((x, iters, n) for iters, scores in by_iters.items() for n, x in enumerate(scores))
    return Comparison.of(ranking([outcome(x, monitor, iters=k, seed=n) for x, k, n in scored]))


@given(st.integers(0, 2**32), st.integers(2, 9))
def test_the_interval_is_that_of_a_paired_t_test_in_any_order(seed, count):
    random = np.random.default_rng(seed)
    scores = random.uniform(0.5, 1, (3, count))
    outcomes = [outcome(x, iters=k, seed=n) for (k, n), x in np.ndenumerate(scores)]
    random.shuffle(outcomes)
    best, *others = Comparison.of(ranking(outcomes)).rows
    assert best.rank.settings == {"iters": scores.mean(1).argmax()}
    for row in others:
        test = stats.ttest_rel(*(scores[x.rank.settings["iters"]] for x in (row, best)))
        assert row.interval == pytest.approx(tuple(test.confidence_interval()))
        assert row.differs == (test.pvalue < 0.05)


@pytest.mark.parametrize(
    ("scores", "ending"),
    [
        (
            {1: [0.90, 0.91, 0.92], 3: [0.905, 0.931, 0.936]},
            "iters=3 has a mean validation accuracy of 92.40% and iters=1 has 91.00%: a lead "
            "of 1.40 points (95% interval -0.63 to 3.43), so the two cannot be told apart.",
        ),
        ({1: [0.5, 0.7, 0.9], 3: [0.51, 0.711, 0.912]}, "0.85 to 1.35), so iters=3 is better."),
        ({1: [0.5], 3: [0.99]}, "but nothing can be said of which setting is better."),
        ({1: [0.5, 0.7]}, "60.00%, with a standard deviation of 14.14 points."),
        ({1: [0.8, 0.8], 3: [0.8, 0.8]}, "0.00 to 0.00), so the two cannot be told apart."),
        ({1: [0.5, 0.6], 3: [0.9, None]}, "but it takes more seeds to compare them."),
        ({1: [0.88, 0.82], 3: [0.9, 0.84]}, "but it takes more seeds to compare them."),
        (
            {1: [0.8, 0.8, 0.8], 2: [0.95, 0.951, None], 3: [0.1, None, None]},
            "without 3 unfinished runs, iters=1 has a mean validation accuracy of 80.00%; by the "
            "95% intervals, it is behind the finished runs of (iters=2), and it takes more seeds "
            "to compare it with (iters=3).",
        ),
        (
            {1: [0.1, 0.11], 2: [0.9, 0.7], 3: [0.9, 0.9]},
            "apart from (iters=2), and it is better than (iters=1).",
        ),
        ({1: [0.1, 0.11], 2: [0.2, 0.21], 3: [0.9, 0.9]}, "better than (iters=2), (iters=1)."),
    ],
)
def test_a_winner_is_named_only_if_the_interval_shows_one(scores, ending):
    assert compared(scores).conclusion().endswith(ending)


def test_a_lower_loss_is_better():
    conclusion = compared({1: [0.5, 0.601], 3: [0.3, 0.4]}, "loss").conclusion()
    assert "a lead of 0.2005 (" in conclusion
    assert conclusion.endswith("so iters=3 is better.")


def test_no_setting_wins_on_images_of_its_own():
    outcomes = [outcome(x / 100 + n / 999, eval_limit=x, seed=n) for x in (10, 90) for n in (0, 1)]
    assert Comparison.of(ranking(outcomes)).conclusion().endswith("so none can win.")


def test_a_failed_seed_does_not_flatter_its_setting():
    assert tables.cells(compared({1: [0.5, 0.7], 2: [0.99, None], 3: [0.8, 0.8]})) == [
        ["iters", "validation accuracy", "spread", "difference", "95% interval", "runs", "failed"],
        ["3", "80.00%", "0.00", "-", "-", "2", "0"],
        ["1", "60.00%", "14.14", "-20.00", "-147.06 to 107.06", "2", "0"],
        ["2", "99.00%", "-", "19.00", "-", "1", "1"],
    ]


def test_the_seeds_of_one_fold_count_once():
    scores = np.random.default_rng(0).uniform(0.5, 1, (2, 3, 4))
    outcomes = [outcome(x, iters=k, fold=f, seed=n) for (k, f, n), x in np.ndenumerate(scores)]
    _, second = Comparison.of(by_setting(outcomes)).rows
    assert second.interval == pytest.approx(
        stats.ttest_rel(*scores.mean(2)[::-1]).confidence_interval()
    )
    assert len(second.scores) == 12


def test_a_confirmation_says_if_the_runner_up_wins():
    outcomes = [outcome(0.9 - k / 10, iters=k, seed=n) for k in (1, 3) for n in range(2)]
    for x, score in zip(outcomes, (0.5, 0.6, 0.7, 0.801), strict=True):
        x.scores["test_accuracy"] = score
    conclusion = Comparison.of(by_setting(outcomes), "test").conclusion()
    assert conclusion.startswith("Over 2 new seeds, iters=1 has a mean test accuracy of 55.00%")
    assert conclusion.endswith("so iters=3 is better.")


@pytest.mark.parametrize("rates", [[1, 2], np.geomspace(1e-4, 1, 12)])
def test_the_flag_that_decides_is_the_important_one(rates):
    noise = np.random.default_rng(0).uniform
    outcomes = [outcome(x + noise(0, 1e-5), leaky=y, rate=x) for x in rates for y in (True, False)]
    assert report.importances(ranking(outcomes))["rate"] > 0.9


def test_the_report_keeps_text_as_text_and_shows_no_test_score(tmp_path):
    monitor, values = "recall:$5%-$10", ("$\\nothing$", "<b>")
    trials = [(0.5 + n / 9, x, y, n) for x in values for y in (1, 3) for n in range(2)]
    outcomes = [outcome(s, monitor, stem=x, iters=y, seed=n) for s, x, y, n in trials]
    report.write_report(tmp_path, Comparison.of(ranking(outcomes)), None, is_running=False)
    html = (tmp_path / "report.html").read_text()
    assert "validation recall:$5%-$10" in html
    assert "<b>" not in html and "12.30%" not in html
    assert {x.stem for x in tmp_path.glob("*.pdf")} == {"differences", "scores", "importances"}
