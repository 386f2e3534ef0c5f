"""Exceptions and warnings. Every exception states its cause and a remedy."""

from collections.abc import Callable
from pathlib import Path


class TopicVaeError(Exception):
    """Base class of the errors that a user can correct. The command line prints them without a traceback.

    Args:
        cause: What failed, with the offending parameter and value.
        remedy: How to correct it. If `parameters` are given, it is a constant template with a `{field}` for each.
        **parameters: For each field of `remedy`, its spelling in Python. The field's name is that of the
            command-line option, with underscores.

    Example:
        >>> error = InputError("The workbook has 2 sheets.", "Select one with {sheet}.", sheet="`sheet`")
        >>> str(error)
        'The workbook has 2 sheets. Select one with `sheet`.'
        >>> error.format_message(lambda name: f"--{name}")
        'The workbook has 2 sheets. Select one with --sheet.'
    """

    def __init__(self, cause: str, remedy: str = "", /, **parameters: str) -> None:
        self.cause, self.remedy, self.parameters = cause, remedy, parameters
        super().__init__(self.format_message(parameters.__getitem__))

    def format_message(self, format_parameter: Callable[[str], str]) -> str:
        """Return the cause and the remedy, with each parameter name spelled by `format_parameter`."""
        spellings = {name: format_parameter(name) for name in self.parameters}
        remedy = self.remedy.format_map(spellings) if spellings else self.remedy
        return f"{self.cause} {remedy}".rstrip()


class InputError(TopicVaeError, ValueError):
    """The texts, a data file or an argument is invalid."""


class NoVocabularyError(InputError):
    """The texts contain no word that is eligible for the vocabulary."""


class ModelFolderError(TopicVaeError, OSError):
    """A model directory is missing, corrupt, not writable, or contains another type of model."""


class HubError(TopicVaeError, OSError):
    """A push to the Hugging Face Hub failed.

    Attributes:
        saved_copy: The directory in which `push_to_hub` saved the model before it failed, if any.
    """

    saved_copy: Path | None = None


class CheckpointError(TopicVaeError, OSError):
    """A training checkpoint cannot be written or resumed."""


class ScratchError(TopicVaeError, OSError):
    """The temporary directory is full or not writable."""


class TrainingError(TopicVaeError, RuntimeError):
    """Training produced a loss or a weight that is not finite."""


class LanguageModelError(TopicVaeError, OSError):
    """The chat model or the server that writes the titles of topics has failed."""


class NoKnownWordsWarning(UserWarning):
    """Some texts contain no known word, so their topic proportions are uninformative."""


class EmbeddingFallbackWarning(UserWarning):
    """The default embedding model is neither cached nor reachable, so a topic model uses corpus statistics only."""


class CollapsedLatentWarning(UserWarning):
    """A latent variable of a generator carries almost no information, so it cannot condition generation."""


class ReadingNote(UserWarning):
    """Reports an assumption about a data file, or a part of it that was skipped."""
