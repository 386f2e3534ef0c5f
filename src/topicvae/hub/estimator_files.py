"""Reading and writing the two files that describe an estimator: its JSON state and its model card."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from .integrity import validate_estimator_state
from .model_card import METRIC_LABELS, CardInfo, can_overwrite_card, is_edited_card
from .model_directory import CARD_FILE, FALLBACK_CARD_FILE, ModelSpec, read_card


def read_estimator_files(spec: ModelSpec, directory: Path) -> tuple[dict[str, Any], CardInfo]:
    """Return the validated state, which is empty if its file is missing, and the inputs of the card."""
    path = directory / spec.estimator_file
    state = dict(json.loads(path.read_bytes())) if path.exists() else {}
    validate_estimator_state(state)
    card_info, card_text = CardInfo(**state.get("card", {})), read_card(directory)
    if card_text and state.get("card_weights") and is_edited_card(state["card_weights"], card_text):
        card_info = replace(card_info, text=card_text)
    return state, card_info


def write_estimator_files(
    spec: ModelSpec, staging: Path, directory: Path, state: Mapping[str, Any], card_info: CardInfo, card_text: str
) -> None:
    """Write the card and the state into `staging`, whose files will replace those of `directory`.

    If the user has edited the card in `directory`, the new one is `FALLBACK_CARD_FILE`.
    """
    existing_text, card_file = read_card(directory), CARD_FILE
    if existing_text is not None and not can_overwrite_card(existing_text, card_text):
        card_file = FALLBACK_CARD_FILE
        warnings.warn(
            f"{directory / CARD_FILE} has been edited, so it is kept. The new card is {card_file}.", stacklevel=5
        )
    (staging / card_file).write_text(card_text, encoding="utf-8")
    scores = {name: value for name, value in (card_info.scores or {}).items() if name in METRIC_LABELS}
    state = {**state, "card": asdict(replace(card_info, scores=scores or None, text=None))}
    (staging / spec.estimator_file).write_text(json.dumps(state, default=_to_json) + "\n", encoding="utf-8")


def _to_json(value: Any) -> Any:
    """Convert the NumPy values and the sets of words that an estimator's parameters may contain."""
    return value.tolist() if hasattr(value, "tolist") else sorted(value)
