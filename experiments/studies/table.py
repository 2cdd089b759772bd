"""Table 1 of Sabour, Frosst and Hinton (2017): do routing and reconstruction help on MNIST?

python -m experiments.studies.table

It trains the paper's own network at every size but tiny.
"""

from experiments import command
from experiments.studies import digits, tuning
from experiments.studies.study import Arms, Settings, Size, open_study

_ARMS: Arms = {
    "1 iteration": {"routing_iters": 1, "decoder": "none"},
    "1 iteration, reconstruction": {"routing_iters": 1},
    "3 iterations": {"decoder": "none"},
    "3 iterations, reconstruction": {},
    # The authors' code scales the margin loss by 1/20, which comes to this in the paper's units.
    "3 iterations, reconstruction at 0.01": {"reconstruction_weight": 0.01},
}
_SIZES = {
    "tiny": Size({"steps": 2}, validation=20, test=20),
    "small": Size({"steps": 430}, validation=10_000, test=10_000),  # half an epoch
    "full": Size({"steps": 21_500, "batch_size": 128}, validation=10_000, test=10_000),  # 50 epochs
}


def main(settings: Settings) -> None:
    size = _SIZES[settings.size]
    cnn = "cnn" if settings.size == "full" else "matched_cnn"
    with open_study("table", settings) as study:
        data = digits.mnist("mnist", size.validation, size.test)
        shared = (study.network if settings.size == "tiny" else {}) | size.training
        for arm, run in study.compare(_ARMS | {"CNN": {"model": cnn}}, shared, data):
            study.table("Test error").add(arm, "MNIST", tuning.error_on_test(run))


if __name__ == "__main__":
    command.run(Settings, main)
