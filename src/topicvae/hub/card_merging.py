"""A three-way merge of a new model card into one that the user has edited on the Hub.

The units are the keys of the YAML metadata and the blocks of the body: headings, paragraphs, tables and code. The
common ancestor is the card of the last push. Only its digests are stored, so text that the user deletes is gone.
"""

__lazy_modules__ = ["yaml"]

import re
from typing import Any, TypedDict

import yaml  # type: ignore[import-untyped]

from .model_card import CHECKSUM_PATTERN, compute_text_digest, has_valid_checksum, strip_card_paths

OUTDATED_TABLE_NOTE = "The next table was edited for an earlier version of the model, and may not describe this one."
_FRONT_MATTER_PATTERN = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_BLOCK_PATTERN = re.compile(r"^```(?s:.*?)^```.*|^#+ .*|^.*\S.*(?:\n(?!```|#+ ).*\S.*)*", re.MULTILINE)
# The blocks of template.md that depend on the weights.
_MEASUREMENT_PATTERN = re.compile(
    r"\| (?:(?:broadest )?topic \| share \| top words|generated text|metric \| value|setting \| value) \|(?:\n\|.*)+"
    r"|(?:Measured on test texts|No test texts were scored\. These metrics come from training)\."
    r"(?: Topic metrics are means over the layers\.)?"
)
_SIGNATURE = "It was trained with the Python package topicvae."
_RESULTS_KEY = "model-index"


class CardDigests(TypedDict):
    """Identifies the parts of a card.

    Attributes:
        blocks: For the digest of each block, the digest of its role.
        metadata: For each key of the metadata, the digest of its value.
    """

    blocks: dict[str, str]
    metadata: dict[str, str]


def compute_card_digests(card: str) -> CardDigests:
    """Return what a later `merge_cards` needs to know about `card`."""
    _, metadata, blocks = _parse_card(card)
    return _compute_digests(metadata, blocks)


def merge_cards(existing_card: str | None, new_card: str, base: CardDigests | None) -> str:
    """Apply the differences between `base` and `new_card` to `existing_card`.

    Args:
        existing_card: The card in the repository, if any.
        new_card: The card of the model that is being pushed.
        base: The digests of the card of the last push, or None if that push did not record them.

    Raises:
        ValueError: If the metadata of a card is not a YAML mapping.
    """
    if existing_card is None or existing_card == new_card or has_valid_checksum(existing_card):
        return new_card
    front_matter, metadata, blocks = _parse_card(strip_card_paths(existing_card))
    _, new_metadata, new_blocks = _parse_card(new_card)
    existing_checksum, checksum = CHECKSUM_PATTERN.search(existing_card), CHECKSUM_PATTERN.search(new_card)
    if base is None:
        if existing_checksum and checksum and existing_checksum["weights"] == checksum["weights"]:
            base_blocks = new_blocks
        elif existing_checksum or _SIGNATURE in existing_card:
            base_blocks = _estimate_generated_blocks(blocks, new_blocks)
        else:
            base_blocks = []
        base = _compute_digests({key: metadata[key] for key in [_RESULTS_KEY] if key in metadata}, base_blocks)
    merged_metadata = _merge_metadata(metadata, new_metadata, base["metadata"])
    if merged_metadata != metadata or not front_matter:
        front_matter = yaml.safe_dump(merged_metadata, sort_keys=False, allow_unicode=True)
    body = "\n\n".join(_merge_blocks(blocks, new_blocks, base["blocks"]))
    # The checksum is that of the generated text, so the result still counts as edited.
    return f"---\n{front_matter}---\n\n{body}\n\n{checksum[0] if checksum else ''}"


def _parse_card(card: str) -> tuple[str, dict[str, Any], list[str]]:
    """Return the YAML text, its value, and the blocks of the body without the checksum comment."""
    card = CHECKSUM_PATTERN.sub("", card)
    match = _FRONT_MATTER_PATTERN.match(card)
    front_matter, body = (match[1], card[match.end() :]) if match else ("", card)
    try:
        metadata = dict(yaml.safe_load(front_matter) or {})
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise ValueError(f"the metadata of README.md is not a YAML mapping ({error})") from error
    return front_matter, metadata, _BLOCK_PATTERN.findall(body)


def _compute_digests(metadata: dict[str, Any], blocks: list[str]) -> CardDigests:
    return {
        "blocks": {compute_text_digest(block): _compute_role(block) for block in blocks},
        "metadata": {str(key): _compute_value_digest(value) for key, value in metadata.items()},
    }


def _compute_role(block: str) -> str:
    """Return a digest that the versions of a block share, such as that of a table's header row."""
    return compute_text_digest("#" if block.startswith("# ") else block.partition("\n")[0])


def _compute_value_digest(value: Any) -> str:
    return compute_text_digest(yaml.safe_dump(value))


def _estimate_generated_blocks(existing: list[str], new: list[str]) -> list[str]:
    """Return the first measurement of each kind in `existing`, and the prose of `new`, which no training changes."""
    measurements = {_compute_role(block): block for block in existing[::-1] if _MEASUREMENT_PATTERN.fullmatch(block)}
    prose = [block for block in new if not (block.startswith("## ") or _MEASUREMENT_PATTERN.fullmatch(block))]
    return [*measurements.values(), *prose]


def _merge_metadata(existing: dict[str, Any], new: dict[str, Any], base: dict[str, str]) -> dict[str, Any]:
    """Apply the keys that changed between the pushes. Where the user set one too, it stays, and lists are united."""
    merged = dict(existing)
    for key in dict.fromkeys([*new, *base]):
        if key in new and _compute_value_digest(new[key]) == base.get(key):
            continue
        is_unedited = key in existing and _compute_value_digest(existing[key]) == base.get(key)
        is_replaceable = is_unedited or key == _RESULTS_KEY  # results are those of the previous weights
        if key not in new:
            if is_replaceable:
                merged.pop(key, None)
        elif not is_replaceable and isinstance(existing.get(key), list) and isinstance(new[key], list):
            merged[key] = [*existing[key], *(value for value in new[key] if value not in existing[key])]
        elif is_replaceable or key not in existing:
            merged[key] = new[key]
    return merged


def _merge_blocks(existing: list[str], new: list[str], base: dict[str, str]) -> list[str]:
    """Replace, insert and remove the blocks that changed between the pushes. The user's blocks stay in place."""
    new_digests = set(map(compute_text_digest, new))
    obsolete_roles = {digest: role for digest, role in base.items() if digest not in new_digests}
    merged = list(existing)
    index = len(merged)  # follows the position in `merged` of the previous block of `new`
    for block in new:
        role = _compute_role(block)
        versions = [position for position, other in enumerate(merged) if _compute_role(other) == role]
        obsolete_versions = [
            position for position in versions if compute_text_digest(merged[position]) in obsolete_roles
        ]
        if block in merged:
            index = merged.index(block) + 1
        elif compute_text_digest(block) in base:
            continue  # it is unchanged, and the user has edited or deleted it
        elif obsolete_versions:
            merged[obsolete_versions[0]] = block
            index = obsolete_versions[0] + 1
        elif versions and block.startswith("|"):
            has_note = versions[0] > 0 and merged[versions[0] - 1] == OUTDATED_TABLE_NOTE
            index = versions[0] - has_note
            merged[index:index] = [block] if has_note else [block, OUTDATED_TABLE_NOTE]
            index += 1
        elif not versions and role not in obsolete_roles.values():
            merged.insert(index, block)
            index += 1
    return [block for block in merged if compute_text_digest(block) not in obsolete_roles]
