"""Table 1 of Sabour, Frosst and Hinton (2017): do routing and reconstruction help on MNIST?

python -m experiments.studies.table

It trains the paper's own network at every size but tiny.
"""

from typing import Any

from experiments import command
from experiments.studies import digits, tuning
from experiments.studies.study import Arms, Settings, open_study

_ARMS: Arms = {
    "1 iteration": {"routing_iters": 1, "decoder": "none"},
    "1 iteration, reconstruction": {"routing_iters": 1},
    "3 iterations": {"decoder": "none"},
    "3 iterations, reconstruction": {},
    # The authors' code scales the margin loss by 1/20, which comes to this in the paper's units.
    "3 iterations, reconstruction at 0.01": {"reconstruction_weight": 0.01},
}
# The training settings (half an epoch when small, 50 when full), the CNN, and the test's size.
_SIZES: dict[str, tuple[dict[str, Any], str, int]] = {
    "tiny": ({"steps": 2}, "matched_cnn", 20),
    "small": ({"steps": 430}, "matched_cnn", 10_000),
    "full": ({"steps": 21_500, "batch_size": 128}, "cnn", 10_000),
}


def main(settings: Settings) -> None:
    training, cnn, num_test = _SIZES[settings.size]
    with open_study("table", settings) as study:
        data = digits.mnist("mnist", num_test, num_test)
        shared = (study.network if settings.size == "tiny" else {}) | training
        for arm, run in study.compare(_ARMS | {"CNN": {"model": cnn}}, shared, data):
            study.table("Test error").add(arm, "MNIST", tuning.error_on_test(run))


if __name__ == "__main__":
    command.run(Settings, main)
