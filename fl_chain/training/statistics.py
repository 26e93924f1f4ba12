"""A site's own statistics of its table: for agreeing on a schema, and for noticing other units."""

from collections.abc import Iterator, Sequence
from math import sqrt

import numpy as np

from fl_chain.errors import InputError
from fl_chain.learning.data.schema import Number, Scaling, Schema, label_texts
from fl_chain.learning.data.source import Source
from fl_chain.learning.data.table import Table
from fl_chain.protocol.encoding import Floats
from fl_chain.tallies.scales import Column, Statistics

# A column is far from its scale if its mean is so many scales away, or its deviation so many times
# wider or narrower. With fewer values, a deviation says too little.
_FAR_MEAN, _FAR_WIDER, _FAR_NARROWER, _FEWEST_VALUES = 3, 4, 6, 10
_FEWEST_SITES_TO_COMPARE = 3


def statistics_of(sources: Sequence[Source], draft: Schema, notes: list[str]) -> Statistics:
    """What one site's answers on the schema are made from. Raises `InputError` for files that could
    not be trained on under it, and reports in `notes` what would be left out."""
    sources = [source for source in sources if len(source)]
    if not sources:
        raise InputError("this site's data has no row")
    counts = np.zeros(len(draft.classes or ()), np.int64)
    for source in sources:
        draft.dataset(source, notes)
        if draft.classes:
            places = label_texts(source, draft.label).places_in(draft.classes)
            counts += np.bincount(places, minlength=len(counts))
    columns = [
        _column(np.concatenate([_values(source, name) for source in sources]))
        for name in _scalings(draft)
    ]
    return Statistics(counts.tolist(), columns)


def far_columns(sources: Sequence[Source], schema: Schema, is_declared: bool) -> Iterator[str]:
    """Names each column in which a file is far from the schema, as one in other units is.

    A schema that was inferred from these files is off as well in that case, so each is then held
    against the middle one.
    """
    tables = [source for source in sources if source.kind == "table" and len(source)]
    if not is_declared and len(tables) < _FEWEST_SITES_TO_COMPARE:
        return
    whose = "the schema has" if is_declared else "most files have"
    for name, usual in _scalings(schema).items():
        values = [_values(source, name) for source in tables]
        columns = list(map(_column, values))
        mean, scale = usual.mean, usual.scale
        if not is_declared:
            known = [(own.mean, own.deviation) for own in columns if own.mean is not None]
            mean, scale = np.median(known, axis=0).tolist()
        for source, own, numbers in zip(tables, columns, values, strict=True):
            if scale and _is_far(own, numbers[~np.isnan(numbers)], mean, scale):
                yield (
                    f"{source.name}: the column {name!r} is {own.mean:.4g} ± {own.deviation:.3g}, "
                    f"but {whose} {mean:.4g} ± {scale:.3g}: is it in other units?"
                )


def _scalings(schema: Schema) -> dict[str, Scaling]:
    """Each numeric column's, and then a regression's label's."""
    found: dict[str, Scaling] = {f.name: f for f in schema.features or () if isinstance(f, Number)}
    return found | ({schema.label: schema.target} if schema.label and schema.target else {})


def _values(source: Source, name: str) -> Floats:
    assert isinstance(source.inputs, Table)
    return source.inputs.numbers(name)


def _column(values: Floats) -> Column:
    known = values[~np.isnan(values)]
    gaps = len(known) < len(values)
    if not len(known):
        return Column(None, 0, gaps)
    unit = float(np.abs(known).max()) or 1  # or the squares of huge values would overflow
    deviation = 0 if known.min() == known.max() else unit * float((known / unit).std())
    return Column(unit * float((known / unit).mean()), deviation, gaps)


def _is_far(own: Column, known: Floats, mean: float, scale: float) -> bool:
    # A yes-or-no column has no units, and may well be rare at one site and common at another.
    if own.mean is None or bool(np.isin(known, (0, 1)).all() and 0 <= mean <= 1):
        return False
    if abs(own.mean - mean) > _FAR_MEAN * scale * (1 + 1 / sqrt(len(known))):
        return True
    is_narrow = 0 < own.deviation < scale / _FAR_NARROWER
    # A site may lack the few large values of a long tail, but its mean then stays near the others'.
    is_shrunk = is_narrow and abs(own.mean) < max(abs(mean), scale / 2) / _FAR_WIDER
    return len(known) >= _FEWEST_VALUES and (is_shrunk or own.deviation > _FAR_WIDER * scale)
