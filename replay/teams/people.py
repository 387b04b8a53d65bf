"""The people file: a CSV with a `user` column, whose other columns become labels."""

import csv
import io
from functools import partial
from pathlib import Path

from replay.errors import UsageError, cause
from replay.keys import RESERVED, label_name
from replay.teams.attribution import People

MAX_BYTES = 20_000_000
#: Spreadsheets save with each, by their region and format.
_DELIMITERS = ",;\t|"


def read_people(file: Path) -> People:
    try:
        return _people(*_from_header_on(_text(file)))
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"--people {file}: {cause(error)}") from None


def _text(file: Path) -> str:
    import charset_normalizer

    with file.open("rb") as stream:
        data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES // 10**6} MB")
    encodings = ["utf_8", "utf_16", "utf_32", "cp1252"]
    best = charset_normalizer.from_bytes(data, cp_isolation=encodings, threshold=1).best()
    if best is None or "\0" in str(best):
        raise ValueError("it is not text. Save it as CSV in UTF-8")
    return str(best)


def _from_header_on(text: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The columns' names, and the numbered rows below. A title may stand above them."""
    for delimiter in _DELIMITERS:
        rows = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
        top = rows(lines := io.StringIO(text, newline=""))
        for row in top:
            if "user" in (cell.strip().lower() for cell in row):
                rest = rows(lines, strict=True)  # or an open quote would swallow all after it
                cells = ([" ".join(cell.split()) for cell in each] for each in rest)
                return [*map(label_name, row)], [(top.line_num + rest.line_num, c) for c in cells]
    raise ValueError("no row has a column named user")


def _people(names: list[str], rows: list[tuple[int, list[str]]]) -> People:
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"two columns are named {twice[0]}")
    labels = [f"user_{name}" if name in RESERVED - {"user"} else name for name in names]
    people = People([label for label in labels if label not in ("", "user")], {})
    for line, cells in rows:
        if any(cells[len(names) :]):
            raise ValueError(f"line {line} has more cells than there are columns. Quote its text")
        own = {label: cell for label, cell in zip(labels, cells, strict=False) if label and cell}
        user = own.pop("user", "").casefold()
        if user and [*map(label_name, cells)] != names:  # a pasted list repeats its header
            known = people.labels.setdefault(user, {})
            if differing := [label for label in own if known.get(label, own[label]) != own[label]]:
                raise ValueError(f"line {line} gives {user} a second {differing[0]}")
            known |= own
    return people
