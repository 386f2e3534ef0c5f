"""Detection of the parts of a table in a CSV file or a worksheet: title, header, data rows and footer.

The rows are told apart by their cells' *shapes*. A column is *typed* if it holds numbers, dates or codes, and a name
above it has another shape than its values.

The error causes in this module start in lowercase, because `readers` prefixes them with the file's path.
"""

import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain, islice, zip_longest
from typing import Any, Self

from ..errors import InputError
from ..validation import ROW_CHUNK_SIZE
from .spooling import Spool, SpoolFile
from .table import Columns, estimate_word_count, is_text_column_name, make_names_unique, warn_about_reading

SAMPLE_ROW_COUNT = 200
HEADER_SEARCH_ROW_COUNT = 30
MAX_FOOTER_ROW_COUNT = 20
MAX_COLUMN_COUNT = 20_000
MIN_SENTENCE_WORD_COUNT = 4
MAX_VALUE_CHARACTERS = 40
MAX_NAME_CHARACTERS = 500
MAX_TITLE_ROW_COUNT = 10
_PLACEHOLDERS = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_NUMBER_PATTERN = re.compile(r"[-+(]?[$€£¥]?\d[\d.,]*(e[-+]?\d+)?[%)]?")
_CODE_PATTERN = re.compile(r"(?=.*\d)[\w-]{8,}")
_PROMPT_PATTERN = re.compile(
    r"\A(please|tell us|describe|explain|share|q\d+)\b|[?？:]\W*(\(.{0,40}\))?\Z", re.IGNORECASE
)
_TOTAL_PATTERN = re.compile(
    r"((grand |sub)?totals?|sum|average|count|gesamt(ergebnis|summe)?|summe|totale?|totaal|итого|合计|总计|合計|합계)"
    r"\W*(\d[\d.,]*\W*\w*\W*)?|\(?\d[\d.,]* (rows?|records?)( affected| selected)?\W*",
    re.IGNORECASE,
)

type Row = Sequence[Any]
type NumberedRow = tuple[int, Row]  # The number is that of the row's first line.


@dataclass(frozen=True)
class _Profile:
    """What the data rows of a table look like.

    Attributes:
        shapes: The shapes of the values of each typed column, by column index.
        sentence_columns: The indices of the columns whose cells are mostly sentences.
        value_counts: How many distinct rows have each `(column index, cell)`.
        width: The median number of cells that are not blank.
        prompt_fraction: The fraction of the sentences that resemble a survey's questions.
    """

    shapes: dict[int, set[str]]
    sentence_columns: set[int]
    value_counts: Counter[tuple[int, str]]
    width: int
    prompt_fraction: float

    @classmethod
    def from_rows(cls, rows: list[Row]) -> Self:
        """Profile the rows that are not blank. The first third may be titles and headers, so it is left out."""
        body = rows[min(HEADER_SEARCH_ROW_COUNT, max(1, len(rows) // 3)) :]
        shapes, sentence_columns, sentences = {}, set(), []
        for index, column in enumerate(zip_longest(*body, fillvalue="")):
            cells = [text for text in map(_strip_cell, column) if text.lower() not in _PLACEHOLDERS]
            column_shapes = [shape for shape in map(_get_shape, cells) if shape]
            column_sentences = list(filter(_is_sentence, cells))
            if len(column_shapes) > 0.7 * len(cells):
                shapes[index] = set(column_shapes)
            elif len(column_sentences) > len(cells) / 2:
                sentence_columns.add(index)
                sentences += column_sentences
        distinct_rows = {tuple(map(_strip_cell, row)) for row in rows}
        return cls(
            shapes,
            sentence_columns,
            Counter((index, cell) for row in distinct_rows for index, cell in enumerate(row) if cell),
            sorted(_count_cells(row) for row in body or rows)[(len(body or rows)) // 2],
            sum(map(_is_prompt, sentences)) / max(1, len(sentences)),
        )

    def count_votes(self, row: Row) -> tuple[int, int]:
        """Return how many cells have the shape of their column's values, and how many have another."""
        matches = mismatches = 0
        for index, cell in enumerate(map(_strip_cell, row)):
            if cell.lower() in _PLACEHOLDERS:
                continue
            if index in self.shapes:
                is_match = _get_shape(cell) in self.shapes[index]
                matches, mismatches = matches + is_match, mismatches + (not is_match)
            elif index in self.sentence_columns and cell.isdecimal():  # pandas names columns 0, 1 and so on.
                mismatches += 1
        return matches, mismatches

    def is_data(self, row: Row) -> bool | None:
        """Return whether `row` is a data row, or `None` if only its sentences suggest so."""
        matches, mismatches = self.count_votes(row)
        if _count_cells(row) < min(2, self.width):
            return False
        if matches or mismatches:
            return matches > mismatches
        cells = list(enumerate(map(_strip_cell, row)))
        if any(self.value_counts[cell] > 1 for cell in cells):
            return True
        sentences = [cell for index, cell in cells if index in self.sentence_columns and _is_sentence(cell)]
        if not sentences or (self.prompt_fraction < 0.2 and any(map(_is_prompt, sentences))):
            return False
        # Beside other names, a long name without a final period could still be part of a header.
        is_certain = len(row) == 1 or all(
            text.endswith((".", "!")) or len(text) > MAX_NAME_CHARACTERS for text in sentences
        )
        return is_certain or None


def build_columns(rows: Iterator[NumberedRow], header: bool | None, remedy: str = "", **parameters: str) -> Columns:
    """Transpose the data rows of a table. Whatever is skipped or assumed is reported as a `ReadingNote`.

    Args:
        rows: All rows, with "" for a blank cell.
        header: Whether the table has a header. With `None`, it is detected.
        remedy: How to correct a row that does not fit the header, with its `parameters` as in `InputError`. Without
            it, the rows are those of a worksheet, whose cells cannot be shifted, so their lengths may vary.
        **parameters: See `remedy`.

    Raises:
        InputError: If there are too many columns, or a row's cells may be shifted.
    """
    sample = _read_sample(rows)
    filled_rows = [(number, row) for number, row in sample if _count_cells(row)]
    if not filled_rows:
        return {}
    profile = _Profile.from_rows([row for _, row in filled_rows])
    # The first rows may be a title if a blank row follows them.
    block_length = next((index for index, (_, row) in enumerate(sample) if not _count_cells(row)), 0)
    names, first_number = _split_header(filled_rows, block_length, profile, header)
    width = len(names) or Counter(len(row) for _, row in filled_rows).most_common(1)[0][0]
    is_single_column = all(_count_cells(row) == 1 and _strip_cell(row[0]) for _, row in filled_rows) and width == 1
    data_rows: Iterator[NumberedRow] = chain((entry for entry in sample if entry[0] >= first_number), rows)
    if is_single_column:
        data_rows = _remove_trailing_blank_lines(data_rows)
    else:
        data_rows = _remove_footer(_skip_blank_rows(data_rows, names), profile)
    if remedy:
        data_rows = _validate_lengths(data_rows, width, profile, remedy, parameters)
    return _transpose((row for _, row in data_rows), names)


def _read_sample(rows: Iterator[NumberedRow]) -> list[NumberedRow]:
    """Read rows until `SAMPLE_ROW_COUNT` of them are not blank. Blank rows before the first such row are dropped."""
    sample: list[NumberedRow] = []
    filled_count = 0
    for number, row in rows:
        _validate_width(len(row))
        filled_count += _count_cells(row) > 0
        if filled_count:
            sample.append((number, row))
        if filled_count == SAMPLE_ROW_COUNT or len(sample) == 1000 * SAMPLE_ROW_COUNT:
            break
    return sample


def _split_header(
    rows: list[NumberedRow], block_length: int, profile: _Profile, header: bool | None
) -> tuple[list[str], int]:
    """Return the column names, which are `[]` without a header, and the number of the first line below them."""
    if header is False:
        return [], 0
    candidates = [row for _, row in rows[:HEADER_SEARCH_ROW_COUNT]]
    index = _find_header(candidates, block_length, profile)
    first_row = _describe_row(candidates[index or 0])
    if index is None and header is None:
        warn_about_reading(f"The first row is read as data: {first_row}. If it is the header, specify that.")
        return [], 0
    index = index or 0
    if header is None and profile.is_data(candidates[index]) is None:
        warn_about_reading(f"The first row is read as the header: {first_row}. If it is data, specify no header.")
    if index:
        warn_about_reading(f"Lines above the header skipped: {index}, starting with {_describe_row(candidates[0])}.")
    last_index = index + _count_subheaders(candidates[index + 1 :], profile)
    if last_index > index:
        warn_about_reading(
            f"Header rows below the column names skipped: {last_index - index}, "
            f"starting with {_describe_row(candidates[index + 1])}."
        )
    return [str(cell) for cell in candidates[index]], rows[last_index][0] + 1


def _find_header(rows: list[Row], block_length: int, profile: _Profile) -> int | None:
    """Return the index of the header among the first rows, or `None` if the first row is data."""
    sentence_cells = (cell for index, cell in enumerate(rows[0]) if index in profile.sentence_columns)
    if any(is_text_column_name(_strip_cell(cell)) for cell in sentence_cells) and _count_cells(rows[0]) > 2:
        return 0  # Even if the other names resemble data, as in "text, 2023, 2024".
    verdicts = [profile.is_data(row) for row in rows]
    verdicts = [True if verdict is None and index else verdict for index, verdict in enumerate(verdicts)]
    # A title such as "Rows, 120" can resemble data, so a usual name is also accepted just below such a row.
    named_indices = [
        index
        for index, row in enumerate(rows[: max(3, len(rows) // 3)])
        if not verdicts[index]
        and verdicts[:index].count(True) <= 2
        and _count_cells(row) >= profile.width / (1 if index else 2)
        and any(is_text_column_name(_strip_cell(cell)) for cell in row)
    ]
    if named_indices:
        return min(named_indices, key=lambda index: any(_get_shape(_strip_cell(cell)) == "9" for cell in rows[index]))
    if 0 < block_length < min(MAX_TITLE_ROW_COUNT, len(rows) - 1) and profile.sentence_columns:
        title, row_below = _describe_row(rows[0]), rows[block_length]
        is_title = all(_count_cells(row) == 1 for row in rows[:block_length]) and " " in title and "?" not in title
        if is_title and not profile.is_data(row_below) and _count_cells(row_below) >= profile.width:
            return block_length
    if verdicts[0]:
        return None
    data_index = verdicts.index(True) if True in verdicts else MAX_TITLE_ROW_COUNT
    # A title is narrower than the table. Of two header rows, the upper one names only groups of columns.
    counts = [_count_cells(row) for row in rows[: max(1, min(data_index, len(rows) - 1))]]
    return next((index for index, count in enumerate(counts) if count >= profile.width), counts.index(max(counts)))


def _count_subheaders(rows: list[Row], profile: _Profile) -> int:
    """Count the rows of survey questions, import IDs or units at the start of `rows`, which follow the header."""
    for index, row in enumerate(rows[:2]):
        if any(_strip_cell(cell).startswith('{"ImportId":') for cell in row):  # Qualtrics
            return index + 1
    if len(rows) < 2 or len(profile.shapes) < 2:
        return 0
    matches, mismatches = profile.count_votes(rows[0])
    has_sentence = any(_is_sentence(_strip_cell(cell)) for cell in rows[0])
    is_always_typed = all(profile.count_votes(row)[0] for row in rows[1:-MAX_FOOTER_ROW_COUNT] or rows[1:2])
    return int(matches == 0 and is_always_typed and (mismatches >= 2 or not has_sentence))


def _remove_footer(rows: Iterator[NumberedRow], profile: _Profile) -> Iterator[NumberedRow]:
    """Yield all rows but the final totals and remarks."""
    last_rows: deque[NumberedRow] = deque(islice(rows, MAX_FOOTER_ROW_COUNT))
    for entry in rows:
        last_rows.append(entry)
        yield last_rows.popleft()
    footer = []
    while last_rows and _is_footer(last_rows[-1][1], profile):
        footer.append(last_rows.pop()[1])
    yield from last_rows
    if footer:
        warn_about_reading(f"Lines below the table skipped: {len(footer)}, starting with {_describe_row(footer[-1])}.")


def _is_footer(row: Row, profile: _Profile) -> bool:
    (index, first_cell), *other_cells = [entry for entry in enumerate(map(_strip_cell, row)) if entry[1]]
    if _TOTAL_PATTERN.fullmatch(first_cell[:100]) and all(_get_shape(cell) for _, cell in other_cells):
        # "Average" could also be the text or the rating of a data row.
        is_text = index in profile.sentence_columns and not re.match("total|grand", first_cell, re.IGNORECASE)
        return not is_text and profile.value_counts[index, first_cell] <= 1
    # A remark, such as "Exported by ...", is alone in its row, in a column that holds no sentences.
    is_remark = index == 0 and index not in profile.sentence_columns and not other_cells and profile.width > 1
    return is_remark and (profile.count_votes(row)[1] > 0 or _is_sentence(first_cell))


def _skip_blank_rows(rows: Iterator[NumberedRow], names: list[str]) -> Iterator[NumberedRow]:
    """Skip blank rows, and the repetitions of the header in files that were concatenated."""
    blank_count = header_count = 0
    for number, row in rows:
        if not any(map(str.strip, map(str, row))):
            blank_count += len(row) > 1  # A blank line without delimiters is not worth a note.
        elif row == names:
            header_count += 1
        else:
            yield number, row
    if blank_count:
        warn_about_reading(f"Blank rows skipped: {blank_count:,}.")
    if header_count:
        warn_about_reading(f"Repetitions of the header skipped: {header_count:,}.")


def _remove_trailing_blank_lines(rows: Iterator[NumberedRow]) -> Iterator[NumberedRow]:
    """Yield the rows of a single column, in which a blank line is an empty text if another row follows it."""
    pending_count = 0
    for number, row in rows:
        if row:
            yield from ((number, [""]) for _ in range(pending_count))
            yield number, row
        pending_count = 0 if row else pending_count + 1


def _validate_lengths(
    rows: Iterator[NumberedRow], width: int, profile: _Profile, remedy: str, parameters: dict[str, str]
) -> Iterator[NumberedRow]:
    """Accept extra cells only if they are blank, and missing cells only if the others are in their columns."""
    short_count = 0
    for number, row in rows:
        if len(row) != width:
            matches, mismatches = profile.count_votes(row)
            is_misplaced = mismatches or (len(row) == 1 and not matches)  # As after an unquoted line break.
            if is_misplaced if len(row) < width else _count_cells(row[width:]):
                raise InputError(
                    f"line {number} has {len(row)} cells, but the table has {width}.", remedy, **parameters
                )
            short_count += len(row) < width
        yield number, row
    if short_count:
        warn_about_reading(f"Rows whose last cells are missing, and are read as blank: {short_count:,}.")


def _transpose(rows: Iterator[Row], names: list[str]) -> Columns:
    """Return the columns that have a name or a cell. An unnamed one is called "column N"."""
    spool_file, row_count = SpoolFile(), 0
    spools = [Spool[Any](file=spool_file) for _ in names]
    is_used = [bool(name.strip()) for name in names]
    for batch in batched(rows, ROW_CHUNK_SIZE):
        cells_by_column = list(zip_longest(*batch, fillvalue=""))
        _validate_width(len(cells_by_column))
        for index, cells in enumerate(cells_by_column):
            if index == len(spools):
                spools.append(Spool(file=spool_file))
                is_used.append(False)
            if is_used[index] or _count_cells(cells):
                is_used[index] = True
                spools[index].extend([""] * (row_count - len(spools[index])))
                spools[index].extend(cells)
        row_count += len(batch)
    used_spools, used_names = [], []
    for index, (spool, name) in enumerate(zip_longest(spools, names)):
        if is_used[index]:
            spool.extend([""] * (row_count - len(spool)))
            spool.source_name = name
            used_spools.append(spool)
            used_names.append(name if name and name.strip() else f"column {index + 1}")
    return dict(zip(make_names_unique(used_names), used_spools, strict=True))


def _validate_width(cell_count: int) -> None:
    if cell_count > MAX_COLUMN_COUNT:
        raise InputError(
            f"a row has {cell_count:,} cells, and the limit is {MAX_COLUMN_COUNT:,}.", "Export fewer columns."
        )


def _strip_cell(cell: Any) -> str:
    return str(cell).strip()


def _count_cells(row: Row) -> int:
    """Count the cells that are not blank."""
    return sum(1 for cell in row if not isinstance(cell, str) or (cell and not cell.isspace()))


def _get_shape(cell: str) -> str | None:
    """Return a key that numbers, dates or codes of one format share, or `None` if `cell` is none of those."""
    if len(cell) > MAX_VALUE_CHARACTERS or not any(map(str.isdecimal, cell)) or estimate_word_count(cell) > 2:
        return None
    if _NUMBER_PATTERN.fullmatch(cell.lower()):
        return "9"
    return "code" if _CODE_PATTERN.fullmatch(cell) else re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "9", cell)).lower()


def _is_sentence(cell: str) -> bool:
    return estimate_word_count(cell[:200]) >= MIN_SENTENCE_WORD_COUNT


def _is_prompt(sentence: str) -> bool:
    return len(sentence) <= MAX_NAME_CHARACTERS and bool(_PROMPT_PATTERN.search(sentence))


def _describe_row(row: Row) -> str:
    text = ", ".join(filter(None, map(_strip_cell, row)))
    return repr(text if len(text) <= 60 else f"{text[:60]}…")
