"""scikit-learn's `set_output` protocol, for a `transform` whose columns depend on its arguments.

scikit-learn's automatic wrapper renames the first parameter to `X` and always labels the columns with
`get_feature_names_out()`. It would therefore break `transform(texts=...)` and `transform(texts, layer=0)`.
"""

__lazy_modules__ = ["pandas"]
from collections.abc import Iterable
from typing import Any, Self

import pandas as pd
from numpy.typing import NDArray
from sklearn import get_config

from ..errors import InputError

OUTPUT_CONTAINERS = ("default", "pandas", "polars")


class OutputContainerMixin:
    """Provides `set_output` to an estimator that is declared with `auto_wrap_output_keys=None`."""

    _output_container: str | None = None

    def set_output(self, *, transform: str | None = None) -> Self:
        """Choose the type that `transform` and `fit_transform` return.

        Args:
            transform: `"default"` for a NumPy array, or `"pandas"` or `"polars"` for a data frame. None changes
                nothing. Until it is set, scikit-learn's global `transform_output` option applies.

        Returns:
            The estimator.

        Raises:
            InputError: If `transform` is any other value.
        """
        if transform is not None:
            if transform not in OUTPUT_CONTAINERS:
                raise InputError(f"`transform` must be one of {OUTPUT_CONTAINERS} or None, got {transform!r}.")
            self._output_container = transform
        return self

    def __sklearn_clone__(self) -> Self:
        return super().__sklearn_clone__().set_output(transform=self._output_container)  # type: ignore[misc]

    def _format_output(self, values: NDArray[Any], texts: object, columns: Iterable[str]) -> Any:
        """Put `values` in the configured container. A pandas frame takes its index from `texts` if that has one."""
        container = self._output_container or get_config()["transform_output"]
        if container == "pandas":
            index = texts.index if isinstance(texts, pd.Series) else None
            return pd.DataFrame(values, index=index, columns=list(columns), copy=False)
        if container == "polars":
            import polars as pl  # an optional dependency

            return pl.DataFrame(values, schema=list(columns), orient="row")
        return values
