"""Compares several heads on the same trunk, with no decoder."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from caps_jax.support.errors import RunError
from caps_jax.support.settings import Constraint, setting
from experiments.studies import study as studies
from experiments.studies.study import Arms

SCALE = 10.0

ROUTED: Arms = {
    "uniform": {"routing": "uniform"},
    "dynamic": {},
    "scaled": {"agreement_scale": SCALE},
}
HEADS: Arms = {"plain": {"model": "twin_cnn"}} | ROUTED
MAX_MIN: Arms = {"max-min": {"routing": "max_min"}}

_OWN = "own"
_TITLE_SUFFIXES = {_OWN: "", "paper": ", on the paper's trunk", "deep": ", on the deep trunk"}


def trunks_setting(*names: str) -> Any:
    constraint = Constraint(f"some of {','.join(names)}", lambda x: {*x.split(",")} <= {*names})
    own = " With own, each network keeps its usual trunk." if _OWN in names else ""
    return setting(",".join(names), f"The trunks on which heads are compared.{own}", constraint)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(studies.Settings):
    trunks: str = trunks_setting(*_TITLE_SUFFIXES)
    heads: str | None = setting(None, "The heads to compare, separated by commas. By default all.")


class Group(NamedTuple):
    """Networks that are compared with each other. `trunk` is "" if each has its own."""

    trunk: str
    arms: Arms
    title_suffix: str


def groups(settings: Settings, network: dict[str, Any], own: Arms, heads: Arms) -> Iterator[Group]:
    """Yields a group for each of --trunks. On the paper's, each position has its own weights."""
    wanted = settings.heads.split(",") if settings.heads else [*heads]
    if not {*wanted} <= {*heads}:
        raise RunError(f"--heads must be some of {','.join(heads)}, got {settings.heads!r}")
    features = 2 * network.get("conv_features", 256)
    trunks: Arms = {
        "paper": {"stem": "paper", "share_weights": False},
        "deep": {"stem": "residual", "conv_features": features, "share_weights": True},
    }
    for name, suffix in _TITLE_SUFFIXES.items():
        if name not in settings.trunks.split(","):
            continue
        if name == _OWN:
            yield Group("", own, suffix)
        else:
            arms = {arm: trunks[name] | {"decoder": "none"} | heads[arm] for arm in wanted}
            yield Group(name, arms, suffix)
