"""Finds the saved run that a command means. A run of other code is never taken for it."""

import collections
import re
from pathlib import Path

from caps_jax.config import user_code
from caps_jax.runs import records
from caps_jax.runs.description import Description, identity_key
from caps_jax.runs.old_digests import old_digest
from caps_jax.runs.saved import SavedRun


def saved_runs(folder: Path, skip_damaged: bool = False) -> list[SavedRun]:
    """Returns the runs in a folder that have a name like NAME-HASH.

    Raises:
        RunError: A run is damaged, and `skip_damaged` is False.
    """
    runs = []
    for path in sorted(folder.glob(f"*/{records.CONFIG}")):
        if re.search("-[0-9a-f]{12}$", path.parent.name):
            try:
                runs.append(SavedRun.read(path.parent))
            except (OSError, ValueError):
                if not skip_damaged:
                    raise
    return runs


class RunIndex:
    """Looks saved runs up by what they were trained with.

    Args:
        runs: The saved runs.
        is_named: Whether the user has named their folder. See `same_code`.
    """

    def __init__(self, runs: list[SavedRun], is_named: bool) -> None:
        self._is_named = is_named
        self._by_settings = collections.defaultdict(list)
        for run in runs:
            self._by_settings[identity_key(run.description, with_code=False)].append(run)

    def with_settings_of(self, wanted: Description) -> list[SavedRun]:
        """Returns the runs that differ from the wanted one at most in the user's code."""
        return self._by_settings.get(identity_key(wanted, with_code=False), [])

    def find(self, wanted: Description) -> SavedRun | None:
        alike = self.with_settings_of(wanted)
        return next((x for x in alike if same_code(x.description, wanted, self._is_named)), None)


def same_code(saved: Description, wanted: Description, is_named: bool) -> bool:
    """Returns whether two runs of the same settings have the same code of the user's.

    The traced programs tell, if the same versions traced both. Otherwise only the sources can be
    compared. Where those could hide an edit, the saved run counts only if its folder `is_named`.
    """
    if saved.sources.keys() != wanted.sources.keys() or changed_names(saved, wanted):
        return False
    then, now = saved.own_code, wanted.own_code
    if then and now and then.tracer == now.tracer:
        return then.program == now.program
    # The digests of earlier formats could miss an edit, unless the code is all in one file.
    return is_named or all(
        user_code.is_in_file(name) and (then or len(user_code.file_digests(name)) <= 1)
        for name in saved.sources
    )


def changed_names(saved: Description, wanted: Description) -> list[str]:
    """Returns each MODULE:NAME that both runs use, and whose source differs."""
    names = [name for name in saved.sources if name in wanted.sources]
    current = wanted.sources if saved.own_code else {name: old_digest(name) for name in names}
    return [name for name in names if saved.sources[name] != current[name]]


def changes(saved: Description, wanted: Description) -> list[str]:
    """Names the files that have changed since a run or, if none is known to have, its parts."""
    then, now = (x.own_code.files if x.own_code else {} for x in (saved, wanted))
    files = [file for file in now if file in then and now[file] != then[file]]
    return files or changed_names(saved, wanted) or [*saved.sources]
