"""The benchmark's flags, and the workloads that they choose."""

import dataclasses

from caps_jax.config.parts import find_routing, option_defaults, option_values
from caps_jax.config.recipes import MODELS
from caps_jax.config.settings import Config, NetworkSettings
from caps_jax.config.user_code import one_of_or_user_code
from caps_jax.models.classifier import Classifier
from caps_jax.racing.layer import Layer
from caps_jax.routing.table import ROUTINGS
from caps_jax.support.errors import RunError
from caps_jax.support.settings import (
    ITERATIONS,
    POSITIVE,
    Checked,
    Constraint,
    Options,
    ending_in,
    names_of,
    one_of,
    setting,
)
from experiments.benchmarks.textbook import TEXTBOOK_ROUTINGS
from experiments.benchmarks.workloads import (
    LAYER,
    NAMES,
    SCAN,
    Workload,
    parse_layer,
    parse_scan,
    select,
    with_size,
)

_DEFAULT = "paper,step"
_CLASSIFIERS = [name for name, x in MODELS.items() if issubclass(x.network, Classifier)]
_ROUTING = one_of_or_user_code(*ROUTINGS)
_ROUTINGS = Constraint(
    f"{_ROUTING.wording}, or several between commas",
    lambda x: all(_ROUTING.holds(name.strip()) for name in x.split(",")),
)

# A workload under each of the routings that are compared, by the routing's name.
Variants = dict[str | None, Workload]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    workload: str | None = setting(
        None, f"What to time. The default is {_DEFAULT}, or step with a network's flags.", NAMES
    )
    layer: str | None = setting(None, "The sizes of a routing layer of your own to time.", LAYER)
    types: int | None = setting(
        None, "The number of child types T in --layer. By default T = I.", POSITIVE
    )
    routing: str | None = setting(
        None, "Replaces each workload's routing. Several are timed side by side.", _ROUTINGS
    )
    scan: str | None = setting(
        None, "Times one workload, by default paper, at each of these sizes.", SCAN
    )
    stem: str | None = setting(None, "Replaces each network's stem.")
    model: str | None = setting(None, "Replaces each network.", one_of_or_user_code(*_CLASSIFIERS))
    batch_size: int | None = setting(None, "Replaces each workload's batch size.", POSITIVE)
    routing_iters: int | None = setting(None, "Replaces each workload's iterations.", ITERATIONS)
    steps: int | None = setting(None, "Has no effect, so that a run's --flagfile serves here too.")
    dtype: str = setting("float32", "The inputs' dtype.", one_of("float32", "bfloat16"))
    precision: str = setting("default", "The matmul precision.", one_of("default", "highest"))
    rounds: int = setting(7, "The number of times that each implementation is timed.", POSITIVE)
    baselines: bool = setting(True, "Also time textbook JAX and PyTorch.")
    forms: bool | None = setting(
        None, "Also time each form of a layer. By default only with one routing and no --scan."
    )
    forward: bool = setting(True, "Also time a layer without its gradients.")
    sweep: bool | None = setting(
        None, "Also time the host's work in a sweep. By default only if no flag picks a workload."
    )
    json: str = setting(
        "runs/benchmark.json", "The output file. A plot goes beside it.", ending_in(".json")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.types and not self.layer:
            raise RunError("--types belongs to a layer of your own: give --layer too")

    @property
    def routings(self) -> list[str | None]:
        return [*dict.fromkeys(map(str.strip, self.routing.split(",")))] if self.routing else [None]

    @property
    def times_forms(self) -> bool:
        return len(self.routings) == 1 and not self.scan if self.forms is None else self.forms

    def network_flags(self, options: Options) -> list[str]:
        """Returns the names of the given flags that only a whole network takes."""
        parts = [name for name in ("model", "stem") if getattr(self, name)]
        return parts + [name for name in options if name in names_of(NetworkSettings)]

    def workloads(self, options: Options) -> dict[str, Variants]:
        """`options` has the other flags of a network, and the options of its parts."""
        of_network = self.network_flags(options)
        own = {"layer": parse_layer(self.layer, self.types)} if self.layer else {}
        default = "step" if of_network else "paper" if self.scan else _DEFAULT
        found = own | (select(self.workload or default) if self.workload or not own else {})
        if of_network and all(isinstance(x, Layer) for x in found.values()):
            raise RunError(f"--{of_network[0]} is for networks: name a --workload such as step")
        changed = {
            name: {routing: self._with_flags(x, routing, options) for routing in self.routings}
            for name, x in found.items()
        }
        if not self.scan:
            return changed
        if len(changed) > 1:
            raise RunError(f"--scan takes one workload, got {len(changed)}")
        (size, values), ((name, variants),) = parse_scan(self.scan), changed.items()
        if getattr(self, size, None):
            raise RunError(f"--scan and --{size} both set that size: give only one")
        return {
            f"{name} {size}={value}": {k: with_size(x, size, value) for k, x in variants.items()}
            for value in values
        }

    def _with_flags(self, workload: Workload, routing: str | None, options: Options) -> Workload:
        if len(self.routings) > 1:  # Each routing takes only its own options.
            taken = {x: option_defaults("routing", str(x)).keys() for x in self.routings}
            others = set().union(*taken.values()) - taken[routing]
            options = {name: x for name, x in options.items() if name not in others}
        if isinstance(workload, Layer):
            routing = routing or str(workload.routing)
            chosen = option_values(Config.of(options | {"routing": routing}), "routing")
            rule = dataclasses.replace(find_routing(routing), name=routing).with_options(**chosen)
            changes: Options = {"routing": routing if routing in TEXTBOOK_ROUTINGS else rule}
        else:
            given = {"model": self.model, "stem": self.stem, "routing": routing}
            parts = {role: name for role, name in given.items() if name}
            changes = {"model": self.model, "settings": tuple((parts | options).items())}
        changes |= {"batch_size": self.batch_size, "routing_iters": self.routing_iters}
        return dataclasses.replace(workload, **{name: x for name, x in changes.items() if x})
