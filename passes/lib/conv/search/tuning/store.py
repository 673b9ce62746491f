"""The file that keeps the winners of tuning. docs/convolutions.md describes its format."""

from __future__ import annotations

import json
import os
import warnings
from pathlib import Path
from typing import Any

_VERSION = 1

Entry = dict[str, Any]

# What this process has timed, for when the file cannot take it.
_unsaved: dict[tuple[Path, str], Entry] = {}


def path() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HLOPASS_TUNING_FILE") or cache / "hlopass" / "tuning.json")


def lookup(key: str) -> Entry | None:
    return (_read(path()) or {}).get(key) or _unsaved.get((path(), key))


def put(key: str, entry: Entry, replacing: Entry | None) -> Entry:
    """Adds `entry`, unless another process has stored one since `replacing` was read. Returns the one that stands."""
    from filelock import FileLock  # Here, so that a clone runs with nothing installed but JAX.

    file = path().resolve()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{file}.lock"):
            if (entries := _read(file)) is not None:
                if entries.get(key, replacing) != replacing:
                    return entries[key]
                # Readers take no lock: they see the old file or the new one, never a part.
                draft = file.with_name(f"{file.name}.new")
                draft.write_text(
                    json.dumps({"version": _VERSION, "entries": entries | {key: entry}}, indent=1), "utf-8"
                )
                draft.replace(file)
                return entry
    except OSError as error:
        warnings.warn(f"hlopass: cannot write the tuning file {file}: {error}", stacklevel=2)
    _unsaved[path(), key] = entry
    return entry


def _read(file: Path) -> dict[str, Entry] | None:
    """The entries, or None if the file must be left as it is."""
    try:
        content = json.loads(file.read_bytes())
        if content["version"] != _VERSION:
            raise ValueError(f"it has version {content['version']}, and this hlopass reads version {_VERSION}")
        for key, entry in content["entries"].items():
            if not isinstance(entry["form"], str) or not all(time > 0 for time in entry["seconds"].values()):
                raise ValueError(f"the entry '{key}' is damaged")
        return content["entries"]
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        cause = str(error)
    except (KeyError, TypeError, AttributeError):
        cause = "it is not laid out as a tuning file"
    warnings.warn(f"hlopass: the tuning file {file} is not used, and is left as it is: {cause}", stacklevel=2)
    return None
