"""The end of a run: the one look at the test set, the pictures, and result.json."""

from typing import Any

import jax
import numpy as np

from caps_jax import CapsNetOutput
from caps_jax.models.images import centre_crop
from experiments.data.dataset import Split
from experiments.figures import report
from experiments.figures.findings import Findings
from experiments.figures.html import write_page
from experiments.figures.perturbations import perturb
from experiments.figures.reconstructions import EXAMPLES, draw_reconstructions
from experiments.training import hosts
from experiments.training.run import Run

_INSPECTED = 5


def finish(run: Run) -> dict[str, Any]:
    program = run.program
    test = run.dataset.test.take(slice(run.config.eval_limit))
    scores, lengths = program.steps.evaluate(run.state, run.hyper, test)
    run.check_finite(scores["loss"], "the test loss", program.total_steps)
    shown = _each_class_in_turn(test.labels)[:EXAMPLES]
    output = program.steps.predict(run.state, run.hyper, test.take(shown))
    result = {
        "test_accuracy": scores["accuracy"],
        "test_loss": scores["loss"],
        "test_examples": scores["examples"],
        "steps": program.total_steps,
        "parameters": program.parameters,
        "images_per_second": program.total_steps * run.config.batch_size / run.seconds,
        "implementation": program.implementation,
        "devices": program.devices_of_a_run,
    }
    hosts.agreed(
        lambda: _write(run, _findings(run, test, shown, output, result=result, lengths=lengths))
    )
    return result


def _write(run: Run, findings: Findings) -> None:
    if findings.output.reconstructions is not None:
        draw_reconstructions(findings).save(run.folder.path / "reconstructions.png")
    write_page(run.folder.path / "report.html", report.render(findings))
    run.folder.write_result(findings.result)


def _findings(
    run: Run, test: Split, shown: np.ndarray, output: CapsNetOutput, **known: Any
) -> Findings:
    program = run.program
    inspected = min(_INSPECTED, program.probe_size, len(shown))
    # At the probe's own size, so that nothing is compiled again.
    images = test.images[np.resize(shown, program.probe_size)]
    inside = program.steps.look_inside(jax.device_put(run.state, jax.local_devices()[0]), images)
    decoder = program.learner.model(run.state).decoder
    return Findings(
        name=run.dataset.name,
        class_names=run.dataset.class_names,
        summary=[program.hardware, *program.summary(), *run.dataset.notes],
        log=run.folder.read_log(),
        test=Split(centre_crop(test.images, run.description.image_shape), test.labels),
        names=run.dataset.names.get("test", np.arange(test.size)),
        shown=shown,
        output=output,
        primary=np.asarray(inside.primary, np.float32)[:inspected],
        couplings=np.asarray(inside.couplings, np.float32)[:, :inspected],
        perturbed=[perturb(decoder, x) for x in output.capsules[:inspected]] if decoder else [],
        **known,
    )


def _each_class_in_turn(labels: np.ndarray) -> np.ndarray:
    """The rows of each class's first example, then of each one's second, and so on."""
    classes = labels if labels.ndim == 1 else labels.argmax(1)
    by_class = np.argsort(classes, kind="stable")
    ranks = np.arange(len(classes)) - np.searchsorted(classes[by_class], classes[by_class])
    return by_class[np.argsort(ranks, kind="stable")]
