"""The numbers that a step is traced with."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import Array

from caps_jax.training.config import Config
from caps_jax.training.optimizers import weight_decay

Metrics = dict[str, Array]


class Hyperparameters(NamedTuple):
    """The settings that are traced, so that runs which differ in them share a compiled step."""

    learning_rate: Array
    m_plus: Array
    m_minus: Array
    down_weight: Array
    spread_start: Array
    spread_end: Array
    clip_norm: Array
    agreement_scale: Array
    weight_decay: Array
    reconstruction_weight: Array
    seed: Array

    @classmethod
    def of(cls, config: Config, image_shape: tuple[int, ...]) -> "Hyperparameters":
        numbers = [getattr(config, name) for name in cls._fields[:-3]]
        numbers += [weight_decay(config), config.weight_of_reconstruction(image_shape)]
        return cls._make([*map(np.float32, numbers), np.uint32(config.seed)])


def untraced(config: Config) -> Config:
    """What the compiler is told of the settings. Of clipping it knows only whether it is on."""
    usual = {name: getattr(Config, name) for name in (*Hyperparameters._fields, "workdir")}
    usual["clip_norm"] = float(config.clip_norm > 0)
    if not config.traces_agreement_scale:
        del usual["agreement_scale"]
    return dataclasses.replace(config, **usual)
