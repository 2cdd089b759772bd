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
    """Of a classifier."""
    test, result, lengths = score_test(run)
    shown = each_class_in_turn(test.labels)[:EXAMPLES]
    output = run.program.steps.predict(run.state, run.hyper, test.take(shown))
    hosts.agreed(
        lambda: _write(run, _findings(run, test, shown, output, result=result, lengths=lengths))
    )
    return result


def score_test(run: Run) -> tuple[Split, dict[str, Any], np.ndarray]:
    """The test split, the contents of result.json, and what is kept of each example's output."""
    program = run.program
    test = run.dataset.test.take(slice(run.config.eval_limit))
    scores, kept = program.steps.evaluate(run.state, run.hyper, test)
    run.check_finite(scores["loss"], "the test loss", program.total_steps)
    result = {f"test_{x}": scores[x] for x in ("accuracy", "loss", "examples") if x in scores} | {
        "steps": program.total_steps,
        "parameters": program.parameters,
        "images_per_second": program.total_steps * run.config.batch_size / run.seconds,
        "implementation": program.implementation,
        "devices": program.devices_of_a_run,
    }
    return test, result, kept


def _write(run: Run, findings: Findings) -> None:
    if findings.output.reconstructions is not None:
        draw_reconstructions(findings).save(run.folder.path / "reconstructions.png")
    write_page(run.folder.path / "report.html", report.render(findings))
    run.folder.write_result(findings.result)


def _findings(
    run: Run, test: Split, shown: np.ndarray, output: CapsNetOutput, **known: Any
) -> Findings:
    program = run.program
    decoder = getattr(program.learner.model(run.state), "decoder", None)
    few = zip(output.capsules[:_INSPECTED], output.lengths, strict=False)
    return Findings(
        name=run.dataset.name,
        class_names=run.dataset.class_names,
        summary=[program.hardware, *program.summary(), *program.races, *run.dataset.notes],
        log=run.folder.read_log(),
        test=Split(centre_crop(test.images, run.description.image_shape), test.labels),
        names=run.dataset.names.get("test", np.arange(test.size)),
        shown=shown,
        output=output,
        routed=_routed(run, test.images[shown[:_INSPECTED]]),
        perturbed=[perturb(decoder, *x) for x in few] if decoder else [],
        **known,
    )


def _routed(run: Run, images: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    if not (size := run.program.probe_size):
        return []
    # At the probe's own size, so that nothing is compiled again.
    state = jax.device_put(run.state, jax.local_devices()[0])
    inside = run.program.steps.look_inside(state, np.resize(images, (size, *images.shape[1:])))
    primary, couplings = (np.asarray(x, np.float32) for x in (inside.primary, inside.couplings))
    return [(primary[n], couplings[:, n]) for n in range(min(size, len(images)))]


def each_class_in_turn(labels: np.ndarray) -> np.ndarray:
    """The rows of each class's first example, then of each one's second, and so on."""
    classes = labels if labels.ndim == 1 else labels.argmax(1)
    by_class = np.argsort(classes, kind="stable")
    ranks = np.arange(len(classes)) - np.searchsorted(classes[by_class], classes[by_class])
    return by_class[np.argsort(ranks, kind="stable")]
