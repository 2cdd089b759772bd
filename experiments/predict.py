"""Scores images with a trained run, and prints CSV: path, label, and each class's length.

python -m experiments.predict --workdir=RUN FILE_OR_FOLDER...

A folder is searched for images at any depth. An .npz gives a row for each of its images.
"""

from caps_jax.serving.table import Settings
from caps_jax.serving.table import write_table as main
from experiments import command

if __name__ == "__main__":
    command.run(Settings, main)
