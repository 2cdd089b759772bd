"""Scores images with a trained run, and prints CSV: path, label, and each class's length.

python -m experiments.predict --workdir=RUN FILE_OR_FOLDER...

A folder is searched for images at any depth. An .npz gives a row for each of its images.
A run that segments writes a PNG mask for each image, in --output=FOLDER.
"""

from caps_jax.serving.settings import PredictSettings as Settings
from experiments import command


def main(settings: Settings) -> None:
    from caps_jax.serving.predict import predict

    predict(settings)


if __name__ == "__main__":
    command.run(Settings, main)
