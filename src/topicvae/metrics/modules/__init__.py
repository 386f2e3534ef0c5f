"""The `evaluate` modules: one directory per metric, with its script and its metric card.

`evaluate.load` parses a script's imports line by line, so each import statement of a script names one object.
"""

from pathlib import Path

from ...errors import InputError

MODULE_NAMES = ("npmi", "bleu_f1", "topic_diversity")


def metric_path(name: str) -> str:
    """Return the local path from which `evaluate.load` loads one of this package's metrics, offline.

    Args:
        name: `"npmi"`, `"bleu_f1"` or `"topic_diversity"`.

    Raises:
        InputError: If there is no module with that name.
    """
    if name not in MODULE_NAMES:
        raise InputError(f"`name` must be one of {list(MODULE_NAMES)}, got {name!r}.")
    return str(Path(__file__).parent / name)
