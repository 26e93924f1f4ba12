"""Recognises row numbers and ids. Files are often sorted by outcome, so a model that gets them
scores well and learns nothing."""

from collections.abc import Sequence

import numpy as np

from fl_chain.errors import InputError
from fl_chain.learning.data.table import Table
from fl_chain.learning.data.texts import key_of, names_an_id

# A column such as ward_id, with no more values than this, names groups and not rows.
_FEW_GROUPS = 12
# In fewer rows than this, a measurement may count upwards by chance.
_ROWS_TO_TELL = 20
# Joined files each count anew. Hours, days and weeks do so after fewer rows than this.
_ROWS_OF_A_FILE = 60


def identifies_rows(name: str, tables: Sequence[Table]) -> bool:
    """Whether a column is an id, by its name or because it counts the rows. Raises `InputError` if
    it may as well be a measurement."""
    key = key_of(name)
    if key == "id" or key.startswith("unnamed:"):
        return True
    # Whole files, as rows that are held out would leave holes in a count.
    sheets = [table.sheet for table in tables if name in table]
    numbers = [sheet.numbers(key) for sheet in sheets]
    if any((values > np.floor(values)).any() for values in numbers):
        return False
    if names_an_id(name):
        distinct = len({value for sheet in sheets for value in sheet.texts(key).present()})
        return distinct > _FEW_GROUPS or distinct == sum(len(sheet.lines) for sheet in sheets) > 2

    columns = [values[np.abs(values) < 2**63] for values in numbers]
    if sum(map(len, columns)) <= 0.9 * sum(map(len, numbers)):
        return False
    steps = np.concatenate([np.diff(column) for column in columns])
    if len(steps) < _ROWS_TO_TELL:
        return False
    if any((np.diff(np.sort(column)) == 0).any() for column in columns):
        return bool(len(steps) > _ROWS_OF_A_FILE * (steps != 1).sum())
    if all(np.ptp(column) < 1.5 * len(column) for column in columns):
        return True
    if (steps > 0).all():
        raise InputError(
            f"the column {name!r} rises from each row to the next, as an id does: list it in "
            "data.ignore, or if it is a measurement, sort the file by another column"
        )
    return False
