"""The end of a run: the one look at the test set, the pictures, and result.json."""

from typing import Any

import jax
import numpy as np

from caps_jax.models.images import centre_crop
from experiments.data.dataset import Split
from experiments.figures import report
from experiments.figures.findings import Findings
from experiments.figures.perturbations import perturb
from experiments.figures.reconstructions import EXAMPLES, draw_reconstructions
from experiments.training.run import Run

_INSPECTED = 5


def finish(run: Run) -> dict[str, Any]:
    config, dataset = run.config, run.dataset
    test = dataset.test.take(slice(config.eval_limit))
    print(f"Scoring {test.size:,} test images", flush=True)
    scores, lengths = run.steps.evaluate(run.state, test)
    run.check_finite(scores["loss"], "the test loss", run.total_steps)
    result = {
        "test_accuracy": scores["accuracy"],
        "test_loss": scores["loss"],
        "test_examples": scores["examples"],
        "steps": run.total_steps,
        "parameters": run.parameters,
        "images_per_second": run.total_steps * config.batch_size / run.seconds,
        "implementation": run.implementation,
        "devices": run.devices,
    }
    findings = _findings(run, test, lengths, result)
    if findings.output.reconstructions is not None:
        draw_reconstructions(findings).save(run.folder.path / "reconstructions.png")
    page = report.render(findings).encode(errors="backslashreplace")
    (run.folder.path / "report.html").write_bytes(page)
    run.folder.write_result(result)
    return result


def _findings(run: Run, test: Split, lengths: np.ndarray, result: dict[str, Any]) -> Findings:
    shown = _each_class_in_turn(test.labels)[:EXAMPLES]
    output = run.steps.predict(run.state, test.take(shown))
    inspected = min(_INSPECTED, run.probe_size, len(shown))
    # At the probe's own size, so that nothing is compiled again.
    inside = run.steps.look_inside(run.state, test.images[np.resize(shown, run.probe_size)])
    decoder = run.learner.model(jax.device_get(run.state)).decoder
    return Findings(
        name=run.dataset.name,
        class_names=run.dataset.class_names,
        summary=[run.hardware, *run.summary(), *run.dataset.notes],
        result=result,
        log=run.folder.read_log(),
        test=Split(centre_crop(test.images, run.description.image_shape), test.labels),
        names=run.dataset.names.get("test", np.arange(test.size)),
        lengths=lengths,
        shown=shown,
        output=output,
        primary=np.asarray(inside.primary, np.float32)[:inspected],
        couplings=np.asarray(inside.couplings, np.float32)[:, :inspected],
        perturbed=[perturb(decoder, x) for x in output.capsules[:inspected]] if decoder else [],
    )


def _each_class_in_turn(labels: np.ndarray) -> np.ndarray:
    """The rows of each class's first example, then of each one's second, and so on."""
    classes = labels if labels.ndim == 1 else labels.argmax(1)
    by_class = np.argsort(classes, kind="stable")
    ranks = np.arange(len(classes)) - np.searchsorted(classes[by_class], classes[by_class])
    return by_class[np.argsort(ranks, kind="stable")]
