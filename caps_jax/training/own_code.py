"""Traces a user's own code: to tell it from other code, and to find which options can be traced."""

import contextlib
import dataclasses
import functools
from typing import Any

from caps_jax.config import parts, user_code
from caps_jax.config.settings import FIELDS, LOGGING, CommandSettings, Config
from caps_jax.data.dataset import Dataset
from caps_jax.runs.description import Description, OwnCode
from caps_jax.runs.records import digest
from caps_jax.runs.tracing import network_digest, tracer_digest
from caps_jax.support.settings import names_of, values_of
from caps_jax.training import hosts
from caps_jax.training.program import Program
from caps_jax.training.step import TracedOptions, without_traced_settings

_NOT_TRACEABLE = "its steps could not be traced"  # Compiling them will tell the user why.


class CodeTracer:
    """Reads and traces a user's code once for a command, so a later edit does not disturb that."""

    def __init__(self) -> None:
        self._source_digest = functools.cache(user_code.source_digest)
        self._file_digests = functools.cache(user_code.file_digests)
        self._programs: dict[Any, str] = {}
        self._networks: dict[str, str | None] = {}

    def with_digests(
        self, description: Description, config: Config, dataset: Dataset
    ) -> Description:
        """Returns a run's description with the digests of its user's code, if it has any."""
        names = [x for x in parts.all_parts(config).values() if user_code.is_user_code(x)]
        sources = {name: self._source_digest(name) for name in names}
        if all(name.startswith(user_code.OPTAX) for name in names):
            return description.with_code(sources, None)

        def own_code() -> OwnCode:
            files = {}
            for name in names:
                files.update(self._file_digests(name))
            traced = self.traceable_options(config, dataset)
            program = self._program_digest(config, dataset, traced)
            network = None if program == _NOT_TRACEABLE else self._network_digest(description)
            return OwnCode(files, program, tracer_digest(), network)

        return description.with_code(sources, hosts.run_on_primary_and_broadcast(own_code))

    def traceable_options(self, config: Config, dataset: Dataset) -> TracedOptions:
        """Returns the float options of a user's routing and loss that their code lets be traced.

        Code that branches on an option, or hands it to `math` or NumPy, needs its value.
        """

        def can_trace(options: TracedOptions) -> bool:
            return self._program_digest(config, dataset, options) != _NOT_TRACEABLE

        floats = _float_options(config)
        if not floats or can_trace(floats):
            return floats
        found: TracedOptions = ()
        for option in floats:
            if can_trace((*found, option)):
                found += (option,)
        return found

    def _network_digest(self, description: Description) -> str | None:
        key = repr(description.network)
        if key not in self._networks:
            self._networks[key] = network_digest(description.network)
        return self._networks[key]

    def _program_digest(self, config: Config, dataset: Dataset, traced: TracedOptions) -> str:
        """Returns a hash of the steps, which is the same for all values of what they trace."""
        incidental = values_of(Config, (*names_of(CommandSettings), *LOGGING, "eval_every"))
        incidental["implementation"] = "xla"
        config = dataclasses.replace(config, **incidental)
        key = program_key(config, dataset, traced)
        if key not in self._programs:
            self._programs[key] = _NOT_TRACEABLE
            with contextlib.suppress(Exception, SystemExit):
                shared = without_traced_settings(config)
                program = Program(shared, dataset, one_device=True, traced=traced)
                self._programs[key] = digest(program.as_text())
        return self._programs[key]


def program_key(config: Config, dataset: Dataset, traced: TracedOptions) -> Any:
    """Returns a key that is equal for runs that can share a `Program` with these traced options."""
    names = {name for _, name in traced}
    others = tuple(option for option in config.options if option[0] not in names)
    shared = dataclasses.replace(without_traced_settings(config), options=others)
    return shared, dataset.digest, traced


def _float_options(config: Config) -> TracedOptions:
    """Returns the float options of a user's routing and loss that nothing else shares."""
    names = parts.all_parts(config)
    values = {role: parts.option_values(config, role) for role in names}
    own = [role for role in ("routing", "loss") if user_code.is_user_code(names.get(role))]
    all_names = [*FIELDS, *(name for options in values.values() for name in options)]
    return tuple(
        (role, name)
        for role in own
        for name, value in values[role].items()
        if isinstance(value, float) and all_names.count(name) == 1
    )
