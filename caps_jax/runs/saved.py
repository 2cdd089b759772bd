"""Opens a saved run. It may come from someone else, so its code is imported only on trust."""

import dataclasses
import os
import re
import warnings
from pathlib import Path
from typing import Any, Self

import jax
from flax import nnx

from caps_jax.config.user_code import ROLES, is_user_code
from caps_jax.data.dataset import Dataset
from caps_jax.data.load import is_named
from caps_jax.data.splits.record import SplitRecord
from caps_jax.models.network import reseeded
from caps_jax.runs import checkpoints, directories, migration, records
from caps_jax.runs.description import Description, check_keys, read_description
from caps_jax.runs.old_digests import is_unchanged
from caps_jax.runs.tracing import network_digest, tracer_digest
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Settings

# TFDS takes other names too, such as NAMESPACE:NAME, whose code it downloads and runs.
_PLAIN_TFDS_NAME = re.compile(r"tfds:\w+(/[\w.-]+)?(:[\d.*]+)?")


@dataclasses.dataclass(frozen=True)
class SavedRun:
    """A run's folder, or a local copy of it.

    Attributes:
        address: What the user calls the folder.
        dataset: The value of --dataset that gives its data, if that is known.
    """

    address: str
    path: Path
    description: Description
    dataset: str | None

    def __str__(self) -> str:
        return self.address

    @classmethod
    def open(cls, address: str | os.PathLike[str]) -> Self:
        """Opens a folder, or downloads one from a bucket.

        Raises:
            FileNotFoundError: The folder holds no run.
            RunError: The run is damaged, or is from a newer release, or holds a link.
        """
        run = cls.read(directories.readable(address), os.fspath(address))
        records.check_no_links(run.path)
        return run

    @classmethod
    def read(cls, path: Path, address: str | None = None) -> Self:
        """Reads only config.json and origin.json."""
        description = read_description(path)
        return cls(address or str(path), path, description, _data_location(path, description))

    def check_trust(self, flags: Settings) -> None:
        """Refuses a run that names a user's code, unless the flags trust it or name it too."""
        network = self.description.network
        sections = [{"model": network.model}, network.arguments, self.description.training]
        sections += self.description.options.values()
        named = {x[role] for x in sections for role in ROLES if is_user_code(x.get(role))}
        if not flags.get("trust_code") and (unknown := named - {*map(flags.get, ROLES)}):
            raise RunError(
                f"{self} uses {' and '.join(sorted(unknown))}, and opening it would run that code. "
                "If you trust it, pass trust_code=True or --trust_code"
            )

    def settings(self, flags: Settings) -> Settings:
        """Returns the run's settings, once `check_trust` has passed with these flags."""
        self.check_trust(flags)
        return self.description.settings() | ({"dataset": self.dataset} if self.dataset else {})

    def warn_of_changed_code(self, *names: str) -> None:
        """Warns if the named code has another source, or gives the network another trace."""
        names = tuple(filter(is_user_code, names))
        changed = [name for name in names if not is_unchanged(self.description, name)]
        own, spec = self.description.own_code, self.description.network
        traced = own.network if own and own.tracer == tracer_digest() else None
        is_in_network = {*names} & {*spec.user_code.values()}
        if not changed and is_in_network and traced and traced != network_digest(spec):
            changed = [f"a value that {' or '.join(names)} reads"]
        for what in changed:
            message = f"{what} has changed since it trained {self}, so results may be wrong"
            warnings.warn(message, stacklevel=4)

    def split_record(self) -> SplitRecord:
        """Reads the run's record of its splits. Raises RunError if that is damaged or missing."""
        description, network = self.description, self.description.network
        for name in migration.split_files(self.path):
            if not (self.path / name).exists():
                cure = f"python -m experiments.train --workdir={self} writes it again"
                raise RunError(f"{self} lacks its {name}: {cure}")
        return SplitRecord.read(
            self.path,
            image_shape=description.input_shape,
            decoding=description.decoding,
            class_names=network.class_names,
            multi_label=network.multi_label,
            digest=description.data_digest,
        )

    def check_not_misread(self, dataset: Dataset) -> None:
        """Raises RunError if data differs from the run's because the run's release misread it."""
        is_its_own = dataset.name == self.description.data["dataset"]
        if is_its_own and (cause := migration.misreading(self.path, dataset)):
            raise RunError(
                f"the data of {self} cannot be read as it was then, since {cause}. To go on from "
                f"its weights, train a new run with --init_from={self}"
            )

    def load_network(
        self,
        flags: Settings,
        routing_iters: int | None = None,
        checkpoint: int | str | None = None,
        **overrides: Any,
    ) -> Any:
        """Returns the trained network in evaluation mode, once `check_trust` has passed.

        `routing_iters` and `checkpoint` are as in `caps_jax.load`. `overrides` replace other
        arguments of the network.
        """
        self.check_trust(flags)
        spec, finetune = self.description.network, self.description.training["finetune"]
        self.warn_of_changed_code(*spec.user_code.values())
        if routing_iters is not None:
            if "routing_iters" not in spec.arguments:
                raise RunError(f"the network of {self} has no routing iterations to change")
            overrides["routing_iters"] = routing_iters
        graph, everything = nnx.split(spec.shapes(finetune, **overrides))
        rng_state, state = nnx.split_state(everything, nnx.RngState, ...)
        name = checkpoints.choose(self.path, checkpoint)
        _, trees = checkpoints.restore(self.path, name, model=nnx.to_pure_dict(state))
        # The weights come from the host, so they are tied to no device and can join any mesh.
        nnx.replace_by_pure_dict(state, jax.device_put(trees["model"]))
        network = nnx.merge(graph, reseeded(rng_state, jax.random.key(0)), state)
        network.eval()
        return network


def _data_location(run: Path, description: Description) -> str | None:
    """Returns where origin.json says that the data is, or else the name of a named data set."""
    origin = records.read_record(run / records.ORIGIN) or {}
    try:
        data = migration.upgrade_origin(origin).get("data", {})
        check_keys(data, {"dataset"})
        name = description.data["dataset"]
        location = data.get("dataset") or (name if is_named(name) else "")
        is_unsafe = location.startswith("tfds:") and not _PLAIN_TFDS_NAME.fullmatch(location)
    except (ValueError, AttributeError) as error:
        raise RunError(f"{run / records.ORIGIN} is damaged ({error})") from error
    return None if is_unsafe else location or None
