"""The keyword options of a run's model, stem and routing, which are settings too."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

from caps_jax.extensions import names
from caps_jax.models import kinds
from caps_jax.routing.table import ROUTINGS
from caps_jax.support.errors import RunError
from caps_jax.support.options import Options, options_of
from caps_jax.training import settings

ARGUMENTS = tuple(x.name for x in dataclasses.fields(settings.Model) if "part" in x.metadata)

_TAKEN = {field.name for field in dataclasses.fields(settings.All)}


class Offer(NamedTuple):
    default: Any
    doc: str


def defaults_of_part(role: str, name: str) -> Options:
    """The options of a model, stem or routing. One that is among `ARGUMENTS` takes that flag."""
    if role == "model":
        found = options_of(kinds.maker_of(name), *kinds.SUPPLIED)
    elif role == "routing" and name not in settings.ONLY_ROUTINGS:
        found = kinds.rule_of(name).options()
    else:
        found = options_of(names.find(name), *kinds.SUPPLIED) if names.is_own(name) else {}
    if clashes := sorted(found.keys() & _TAKEN - {*ARGUMENTS}):
        raise RunError(f"the option {clashes[0]} of {name} is a setting of the runner's: rename it")
    return found


def offered(parts: Iterable[tuple[str, object]]) -> dict[str, Offer]:
    """The further flags that the package's parts bring, and any of the user's among these."""
    ours = [*(("model", x) for x in kinds.NETWORKS), *(("routing", x) for x in ROUTINGS)]
    own = [(role, str(x)) for role, x in parts if role in names.ROLES and names.is_own(x)]
    found = {}
    for role, name in ours + own:
        docs = kinds.class_of(name).option_docs if role == "model" else {}
        for option, default in defaults_of_part(role, name).items():
            found[option] = Offer(default, docs.get(option, f"An option of --{role}={name}."))
    return {option: offer for option, offer in found.items() if option not in ARGUMENTS}
