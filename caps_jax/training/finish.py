"""The end of a run: the one look at the test set, the pictures, and result.json."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from caps_jax import CapsNetOutput
from caps_jax.data.dataset import Split
from caps_jax.models.images import centre_crop
from caps_jax.models.saved import RESULT_FILE
from caps_jax.reports import report
from caps_jax.reports.findings import Findings
from caps_jax.reports.perturbations import perturb
from caps_jax.reports.reconstructions import EXAMPLES, draw_reconstructions
from caps_jax.support.console import complain
from caps_jax.support.errors import one_line
from caps_jax.support.signals import deferred_stops
from caps_jax.support.writing import write_png, write_text
from caps_jax.training import hosts
from caps_jax.training.results import on_copies, score_test
from caps_jax.training.run import Run

_INSPECTED = 5


def finish(run: Run) -> dict[str, Any]:
    """Scores a classifier on the test split, and writes its result and its report."""
    test, result, lengths = score_test(run)
    shown = each_class_in_turn(test.labels)[:EXAMPLES]
    output = run.program.steps.predict(run.state, run.hyper, test.take(shown))

    def draw() -> None:
        findings = _findings(run, test, shown, output, result=result, lengths=lengths)
        write_text(run.folder.path / "report.html", report.render(findings))
        if output.reconstructions is not None:
            write_png(run.folder.path / "reconstructions.png", draw_reconstructions(findings))

    hosts.agreed(lambda: write_and_draw(run, result, draw))
    return result


def write_and_draw(run: Run, result: dict[str, Any], draw: Callable[[], None]) -> None:
    """Writes the result first, so that no failure of the pictures costs it."""
    with deferred_stops():
        run.folder.write_result(result)
        try:
            draw()
        except Exception as error:  # Fonts, plots and memory fail in many ways.
            complain(
                f"The result is saved, but its pictures failed ({one_line(error)}). To try again, "
                f"remove {run.folder.path / RESULT_FILE} and run the same command"
            )


def _findings(
    run: Run, test: Split, shown: np.ndarray, output: CapsNetOutput, **known: Any
) -> Findings:
    program = run.program
    decoder = getattr(program.learner.model(run.state), "decoder", None)
    few = zip(output.capsules[:_INSPECTED], output.lengths, strict=False)
    return Findings(
        name=run.dataset.name,
        class_names=run.dataset.class_names,
        summary=[
            *on_copies(known["result"]),
            program.hardware,
            *program.summary(),
            *program.races,
            *run.dataset.notes,
        ],
        log=run.folder.log.read(),
        test=Split(centre_crop(test.images, run.description.image_shape), test.labels),
        names=run.dataset.names.get("test", np.arange(run.dataset.test.size))[
            run.scored_rows("test")
        ],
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
    inside = run.program.steps.trace(state, np.resize(images, (size, *images.shape[1:])))
    primary, couplings = (np.asarray(x, np.float32) for x in (inside.primary, inside.couplings))
    return [(primary[n], couplings[:, n]) for n in range(min(size, len(images)))]


def each_class_in_turn(labels: np.ndarray) -> np.ndarray:
    """The rows of each class's first example, then of each one's second, and so on."""
    classes = labels if labels.ndim == 1 else labels.argmax(1)
    by_class = np.argsort(classes, kind="stable")
    ranks = np.arange(len(classes)) - np.searchsorted(classes[by_class], classes[by_class])
    return by_class[np.argsort(ranks, kind="stable")]
