"""What a sweep concludes from its trials' scores, and how the report shows it."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from caps_jax.sweeps import paper, plots, report, tables
from caps_jax.sweeps.comparison import Comparison, best_of_each_method
from caps_jax.sweeps.results import Outcome, by_setting, ranking
from caps_jax.tasks.task import Monitor


def outcome(score, monitor="accuracy", **varied):
    scores = {"validation_loss": 1, f"validation_{monitor}": score, f"test_{monitor}": 0.123}
    status, scores, curve = ("finished", scores, [(1, score)]) if score else ("failed", {}, [])
    no_luck = dict.fromkeys(("validation", "test"), np.zeros(99))  # in the draw of the examples
    scores = scores and scores | {"parameters": 12345}
    return Outcome("trial", varied, status, scores, curve, Monitor(monitor), None, no_luck, 0.0123)


def compared(by_iters, monitor="accuracy"):
    scored = ((x, iters, n) for iters, scores in by_iters.items() for n, x in enumerate(scores))
    return Comparison.of(ranking([outcome(x, monitor, iters=k, seed=n) for x, k, n in scored]))


@given(st.integers(0, 2**32), st.integers(2, 9))
def test_three_settings_get_paired_intervals_that_are_widened_for_three_pairs(seed, count):
    random = np.random.default_rng(seed)
    scores = random.uniform(0.5, 1, (3, count))
    outcomes = [outcome(x, iters=k, seed=n) for (k, n), x in np.ndenumerate(scores)]
    random.shuffle(outcomes)
    best, *others = Comparison.of(ranking(outcomes)).rows
    assert best.rank.settings == {"iters": scores.mean(1).argmax()}
    for row in others:
        test = stats.ttest_rel(*(scores[x.rank.settings["iters"]] for x in (row, best)))
        expected = np.clip(test.confidence_interval(1 - 0.05 / 3), -1, 1)
        assert (row.interval or (-1, 1)) == pytest.approx(tuple(expected))
        assert row.differs == (test.pvalue < 0.05 / 3)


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
        (
            {1: [0.8, 0.8, 0.8], 2: [0.95, 0.951, None], 3: [0.1, None, None]},
            "without 3 unfinished runs, iters=1 has a mean validation accuracy of 80.00%; by the "
            "95% intervals, it is behind the finished runs of (iters=2), and it takes more seeds "
            "to compare it with (iters=3).",
        ),
        (
            {1: [0.1, 0.11], 2: [0.9, 0.88], 3: [0.9, 0.9]},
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
        ["1", "60.00%", "14.14", "-20.00", "-", "2", "0"],
        ["2", "99.00%", "-", "19.00", "-", "1", "1"],
    ]


def test_the_seeds_of_one_fold_count_once():
    scores = np.random.default_rng(0).uniform(0.5, 1, (2, 3, 4))
    outcomes = [outcome(x, iters=k, fold=f, seed=n) for (k, f, n), x in np.ndenumerate(scores)]
    _, second = Comparison.of(by_setting(outcomes)).rows
    expected = stats.ttest_rel(*scores.mean(2)[::-1]).confidence_interval()
    assert second.interval == pytest.approx(expected)
    assert len(second.scores) == 12


def test_a_confirmation_says_if_the_runner_up_wins():
    outcomes = [outcome(0.9 - k / 10, iters=k, seed=n) for k in (1, 3) for n in range(2)]
    for x, score in zip(outcomes, (0.5, 0.6, 0.7, 0.801), strict=True):
        x.scores["test_accuracy"] = score
    conclusion = Comparison.on_test(by_setting(outcomes)).conclusion()
    assert conclusion.startswith("Over 2 new seeds, iters=1 has a mean test accuracy of 55.00%")
    assert conclusion.endswith("so iters=3 is better.")


@pytest.mark.parametrize("rates", [[1, 2], np.geomspace(1e-4, 1, 12)])
def test_the_flag_that_decides_is_the_important_one(rates):
    noise = np.random.default_rng(0).uniform
    outcomes = [outcome(x + noise(0, 1e-5), leaky=y, rate=x) for x in rates for y in (True, False)]
    assert plots.importances(ranking(outcomes))["rate"] > 0.9


def test_the_report_keeps_text_as_text_and_shows_no_test_score(tmp_path):
    monitor, values = "recall:$5%-$10", ("$\\nothing$", "<b>")
    trials = [(0.5 + n / 9, x, y, n) for x in values for y in (1, 3) for n in range(2)]
    outcomes = [outcome(s, monitor, stem=x, iters=y, seed=n) for s, x, y, n in trials]
    report.write_report(
        tmp_path, report.Comparisons(Comparison.of(ranking(outcomes))), is_running=False
    )
    html = (tmp_path / "report.html").read_text()
    assert "validation recall:$5%-$10" in html
    assert "<b>" not in html and "12.30%" not in html
    drawn = {x.stem for x in tmp_path.glob("*.pdf")}
    assert drawn == {"differences", "curves", "scores", "importances"}


def methods(names=("dynamic", "uniform", "my_file:f")):
    """The last name has an option, and is best at eps=2."""
    settings = [{"routing": x} for x in names[:2]] + [
        {"routing": names[2], "eps": x} for x in (1, 2)
    ]
    scores = [0.80, 0.801, 0.802], [0.7, 0.702, 0.703], [0.5, 0.6, 0.7], [0.79, 0.81, 0.83]
    pairs = zip(settings, scores, strict=True)
    ranks = ranking([outcome(x, **flags, seed=n) for flags, xs in pairs for n, x in enumerate(xs)])
    return Comparison.of(best_of_each_method(ranks, "routing", [*names]), "routing", len(ranks))


def test_each_method_is_at_its_best_and_is_compared_with_the_baseline(tmp_path):
    assert methods().conclusion() == (
        "Over 3 seeds, the baseline routing=dynamic has a mean validation accuracy of 80.10%; "
        "routing=uniform is worse, at a difference of -9.93 points (95% interval -10.30 to -9.57); "
        "routing=my_file:f cannot be told apart from it, at a difference of 0.90 points (95% "
        "interval -11.04 to 12.84)."
    )
    paper.write_tables(tmp_path, methods())
    rows = (tmp_path / "table.tex").read_text().splitlines()[8:11]
    assert rows == [
        r"dynamic & -- & 80.10 $\pm$ 0.10 & -- & 12,345 & 12.3 \\",
        r"uniform & -- & 70.17 $\pm$ 0.15 & $-$9.93 ($-$10.30, $-$9.57) & 12,345 & 12.3 \\",
        r"my\_file:f & 2 & 81.00 $\pm$ 2.00 & +0.90 ($-$11.04, +12.84) & 12,345 & 12.3 \\",
    ]


def test_a_name_cannot_break_out_of_its_cell(tmp_path):
    paper.write_tables(tmp_path, methods(("a|b\n*c*", r"\input{x} & 5%", "<i>")))
    markdown, latex = ((tmp_path / f"table.{x}").read_text() for x in ("md", "tex"))
    assert r"\input" not in latex and r"\& 5\%" in latex
    assert {line.replace(r"\|", "").count("|") for line in markdown.splitlines()[:5]} == {7}
    assert "<i>" not in markdown


@pytest.mark.parametrize("plot", [plots.differences, plots.curves, plots.scores_by_flag])
@pytest.mark.parametrize("count", [2, 12])
def test_no_labels_collide_or_leave_the_figure(plot, count):
    names = [f"a_package.with_a_long_name:routing_number_{n}" for n in range(count)]
    points = itertools.product(enumerate(names), (0.001, 0.01), range(2))
    outcomes = [
        outcome(0.5 + k / 50 + n / 99, routing=x, rate=y, seed=n) for (k, x), y, n in points
    ]
    figure = plot(Comparison.of(ranking(outcomes)))
    figure.draw_without_rendering()
    texts = [text for legend in figure.legends for text in legend.get_texts()]
    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            low, high = sorted(axis.get_view_interval())
            texts += [x.label1 for x in axis.get_major_ticks() if low <= x.get_loc() <= high]
            texts.append(axis.label)
    boxes = [x.get_window_extent() for x in texts if x.get_visible() and x.get_text()]
    assert len(boxes) > 4
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
