"""Reading and writing the tuning file, which keeps the winners of tuning between processes.

docs/convolutions.md describes its format, and `stored_names.py` makes its keys and the names of its forms. Several
processes may share the file. One that is damaged, or of an unknown version, is neither used nor overwritten.
"""

from __future__ import annotations

import json
import os
import warnings
from pathlib import Path
from typing import Any

_VERSION = 1

# One op's result: under "form" the winner's stored name, and under "seconds" the time of each candidate, by name.
Entry = dict[str, Any]

# What this process has timed but could not write, by file and key, so that it is not timed again.
_unsaved: dict[tuple[Path, str], Entry] = {}


def path() -> Path:
    """Return where the tuning file is: at `HLOPASS_TUNING_FILE`, or else in the user's cache folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HLOPASS_TUNING_FILE") or cache / "hlopass" / "tuning.json")


def lookup(key: str) -> Entry | None:
    """Return the entry for a key, or None if there is none."""
    return (_read(path()) or {}).get(key) or _unsaved.get((path(), key))


def put(key: str, entry: Entry, replacing: Entry | None) -> Entry:
    """Store `entry` under `key`, and return the entry that now stands.

    `replacing` is what `lookup` gave before the op was timed. If another process has stored a different entry since,
    that one stands, so that all processes use the same form. If the file is unusable or cannot be written, `entry` is
    kept for this process only.
    """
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
    """Return the file's entries, or `{}` if it does not exist. Warn and return None if it is unusable."""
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
