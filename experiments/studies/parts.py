"""Do capsules keep the relations between parts that pooling loses?

python -m experiments.studies.parts

Networks learn to name intact objects. Their scores must then tell an intact object from the same
one with its parts shuffled. An AUROC of 50% is chance.
"""

import numpy as np
from scipy.stats import rankdata

from caps_jax import CapsNetOutput, reconstruction_loss
from caps_jax.data.dataset import Dataset
from caps_jax.models.pixels import to_unit_range
from experiments import command
from experiments.studies import tuning
from experiments.studies.data.objects import OBJECTS, draw_objects
from experiments.studies.study import ARMS, Settings, conducted

# Steps, training objects, and objects in each other split.
_SIZES = {"tiny": (2, 20, 20), "small": (500, 10_000, 2000), "full": (10_000, 100_000, 10_000)}


def main(settings: Settings) -> None:
    steps, many, few = _SIZES[settings.size]
    with conducted("parts", settings) as study:
        splits = draw_objects(many, 0), draw_objects(few, 1), draw_objects(few, 2)
        data, shuffled = Dataset("objects", tuple(OBJECTS), *splits), draw_objects(few, 2, True)
        study.examples |= {"intact": data.test.images, "shuffled": shuffled.images}
        for arm, run in study.compare(ARMS, study.network | {"steps": steps}, data):
            state, scores = tuning.state_of(run), []
            for name, split in (("intact", data.test), ("shuffled", shuffled)):
                output = run.steps.predict(state, run.hyper, split)
                scores.append(_signs_of_an_object(output, split.images))
                named = np.mean(output.lengths.argmax(1) == split.labels)
                study.table("Named as the object that has its parts").add(arm, name, named)
            for sign in scores[0]:
                area = auroc(scores[0][sign], scores[1][sign])
                study.table("AUROC of intact against shuffled").add(arm, sign, area)


def auroc(positive: np.ndarray, negative: np.ndarray) -> float:
    """The chance that a positive outscores a negative, with a tie as half."""
    ranks = rankdata(np.concatenate([positive, negative]))[: len(positive)]
    return float(ranks.mean() - (len(positive) + 1) / 2) / len(negative)


def _signs_of_an_object(output: CapsNetOutput, images: np.ndarray) -> dict[str, np.ndarray]:
    """A CNN's probability saturates, so it is also judged by its logit and by its lead."""
    ranked = np.sort(output.logits, 1)
    signs = {"top score": ranked[:, -1], "lead": ranked[:, -1] - ranked[:, -2]}
    if output.reconstructions is None:
        return signs
    errors = reconstruction_loss(output.reconstructions, to_unit_range(images))
    return signs | {"reconstruction": -np.asarray(errors)}


if __name__ == "__main__":
    command.run(Settings, main)
