import jax
import numpy as np
import pytest
from flax import nnx

from caps_jax import CapsNet, margin_loss
from caps_jax.config.settings import Config
from caps_jax.data.dataset import Dataset, Split
from caps_jax.training import health
from caps_jax.training.step import make_task
from tests import tiny


def warnings(labels, lengths, steps=150, warmup=0, **settings):
    """What a run says whose output is `lengths`, whatever the image."""
    classes = len(lengths)
    split = Split(np.zeros((len(labels), 1, 1, 1)), np.array(labels))
    data = Dataset("x", ("",) * classes, split, split, split)
    plateaus = health.Plateaus(
        Config(**settings),
        make_task(Config(task="classification"), data.class_names).class_frequencies(data),
        warmup,
    )
    targets = jax.nn.one_hot(split.labels, classes)
    loss = float(margin_loss(np.broadcast_to(lengths, targets.shape), targets).mean())
    metrics = {"margin_loss": loss, "mean_length": np.mean(lengths)}
    return [w for step in range(steps) if (w := plateaus.observe(step + 1, metrics))]


@pytest.mark.parametrize(
    ("labels", "lengths", "expected"),
    [
        (range(10), [0.0] * 10, "0.81: every class capsule has length 0"),
        (range(10), [1.0] * 10, "3.645: every class capsule has length 1"),
        (range(3), [0.0] * 3, "0.81: every class capsule has length 0"),
        (range(3), [1.0] * 3, "0.81: every class capsule has length 1"),
        (range(2), [0.6333] * 2, "0.2133: the output ignores the input"),
        (range(10), [0.2455] * 10, "0.5236: the output ignores the input"),
        ([0, 0, 0, 1], [0.7857, 0.42], "0.1646: the output ignores the input"),
    ],
)
def test_each_plateau_is_named_once(labels, lengths, expected):
    (warning,) = warnings(labels, lengths)
    assert expected in warning
    assert "--" in warning


def test_balanced_weights_move_the_plateau():
    labels, balanced = [0, 0, 0, 1], {"class_weights": "balanced"}
    assert warnings(labels, [0.7857, 0.42], **balanced) == []
    assert "0.2133: the output ignores" in warnings(labels, [0.6333] * 2, **balanced)[0]


def test_a_loss_that_is_elsewhere_or_passes_through_is_no_plateau():
    assert warnings(range(10), [0.5] * 10) == []
    assert warnings(range(10), [0.0] * 10, steps=59) == []


def test_a_step_of_the_warm_up_counts_for_its_share_of_the_rate():
    """The shares of steps 1 to n add up to n (n + 1) / 4002, which passes 60 at 490."""
    assert warnings(range(10), [0.0] * 10, steps=489, warmup=2000) == []
    assert len(warnings(range(10), [0.0] * 10, steps=490, warmup=2000)) == 1


@pytest.mark.slow
def test_a_stuck_run_says_so_and_reports_it(tmp_path, capsys):
    tiny.train(tmp_path, vote_scale=1e-6, learning_rate=1e-12, steps=70, checkpoint_every=100)
    assert "Step 64: The margin loss is stuck near 0.81" in capsys.readouterr().out
    assert "stuck near 0.81" in (tmp_path / "report.html").read_text()
    assert tiny.metrics(tmp_path)[-1]["dead_classes"] == 1


def test_the_probe_counts_the_channels_of_a_network_that_never_fire():
    model = CapsNet((17, 17, 1), 3, conv_features=8, primary_types=2, rngs=nnx.Rngs(0))
    images = jax.random.uniform(jax.random.key(0), (16, 17, 17, 1))
    model.stem.conv.bias[...] = np.float32([-100] * 3 + [1] * 5)
    assert health.diagnostics(model.trace(images))["dead_stem"] == 3 / 8


def test_vital_signs():
    primary = np.array([[0.5, 0.0, 0.0, 0.0], [0.0, 0.3, 0.0, 0.005]]).reshape(2, 1, 1, 4)
    couplings = np.full((2, 2, 1, 1, 4, 2), 0.5)
    couplings[-1, 0] = [1, 0]
    stem = np.zeros((2, 3, 3, 5)) + np.array([0, -0.7, 0, 0, 0])  # A batch norm moves the zeros.
    stem[0, 1, 2, 2] = stem[1, :, :, 3] = stem[:, 0, 0, 4] = 0.1
    lengths = np.array([[0.8, 0], [0.4, 0]])
    activations = {"primary": primary, "hidden_1": primary[..., 1:]}
    trace = health.RoutingTrace(
        stem=stem, activations=activations, children=primary, couplings=couplings, lengths=lengths
    )
    signs = health.diagnostics(trace)
    assert signs == pytest.approx(
        {
            "primary_length": 0.805 / 8,
            "longest_class_length": 0.6,
            "class_length": 0.3,
            "dead_stem": 0.4,
            "dead_primary": 0.5,
            "dead_hidden_1": 2 / 3,
            "dead_classes": 0.5,
            "coupling_entropy": 0.5,
        }
    )
    with pytest.raises(ValueError, match="must be from 0 to 1"):
        health.diagnostics(trace._replace(lengths=-lengths))
