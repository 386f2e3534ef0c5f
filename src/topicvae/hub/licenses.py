"""The license of a base model, which must accompany the weights that are derived from it."""

from pathlib import Path

from huggingface_hub import metadata_load

from .model_directory import CARD_FILE

LICENSE_PATTERNS = ("LICEN[SC]E*", "[Ll]icen[sc]e*", "NOTICE*", "USE_POLICY*")
MAX_LICENSE_BYTES = 500_000  # per file


def read_license_name(directory: Path) -> str | None:
    """Return the license in the metadata of a model's card. A custom license has its name and its link."""
    card_path = directory / CARD_FILE
    metadata = (metadata_load(card_path) if card_path.is_file() else None) or {}
    names = metadata.get("license_name") or metadata.get("license") or []
    name = ", ".join(map(str, names if isinstance(names, list) else [names]))
    link = str(metadata.get("license_link") or "")
    return (f"{name} ({link})" if name and link.startswith("http") else name) or None


def read_license_text(directory: Path) -> str | None:
    """Return the model's license, notice and use policy files, each below its name."""
    paths = sorted({path for pattern in LICENSE_PATTERNS for path in directory.glob(pattern)})
    texts = [
        f"{path.name}\n\n{path.read_text(encoding='utf-8', errors='replace')}"
        for path in paths
        if path.is_file() and path.suffix.lower() not in (".pdf", ".docx") and path.stat().st_size <= MAX_LICENSE_BYTES
    ]
    return "\n\n".join(texts) or None
