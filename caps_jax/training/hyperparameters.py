"""The numbers that a step is traced with."""

from typing import NamedTuple

import numpy as np
from jax import Array

from caps_jax.training.config import Config

Metrics = dict[str, Array]


class Hyperparameters(NamedTuple):
    """The settings that are traced, so that runs which differ in them share a compiled step."""

    learning_rate: Array
    m_plus: Array
    m_minus: Array
    down_weight: Array
    spread_start: Array
    spread_end: Array
    reconstruction_weight: Array
    seed: Array

    @classmethod
    def of(cls, config: Config, image_shape: tuple[int, ...]) -> "Hyperparameters":
        numbers = [getattr(config, name) for name in cls._fields[:-2]]
        numbers.append(config.weight_of_reconstruction(image_shape))
        return cls._make([*map(np.float32, numbers), np.uint32(config.seed)])
