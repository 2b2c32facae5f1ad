"""Builds a fitted encoding from the column summaries, and warns of columns that look wrong."""

import dataclasses
import itertools
import math
import re

import pyarrow as pa

from orca._arrow import arrays
from orca._arrow.encoding import kinds, text_stats, values
from orca._arrow.encoding.counts import ValueStats, Vocabulary
from orca._arrow.encoding.encoding import CATEGORIES, NUMBERS, Encoding
from orca._arrow.encoding.kinds import (
    Calendar,
    Categorical,
    Numeric,
    Sequence,
    Text,
    Vector,
    sequence,
    vector,
)
from orca._arrow.encoding.kinds.base import FittedColumn, FittedEvents, codec_of
from orca._arrow.encoding.labels import Label, LabelSample
from orca._arrow.encoding.seen_times import SeenTimes
from orca._arrow.encoding.summary import EncoderFitRequest, Findings, Summary
from orca._arrow.encoding.text_stats import TextStats
from orca._arrow.encoding.word_counts import WordCounts
from orca._arrow.selection import Selection, names_in
from orca._runtime.arguments import suggest
from orca._runtime.log import warn
from orca.errors import DataError

_SAMPLED_LABELS = 256
# The names of forward's own arguments, which no column that it gets by name can have.
_RESERVED = (NUMBERS, CATEGORIES, "self")
# What pandas calls an index without a name when it becomes a column.
_OLD_INDEX = re.compile(r"index|level_\d+")


def features_for(encoding: Encoding, selection: Selection) -> Selection:
    """Return the selection with the encoder's features filled in.

    Those are the columns it was fitted on, or else the named ones, or else all remaining columns.
    """
    features = selection.features
    if features is not None:
        if not (isinstance(features, list) and all(isinstance(each, str) for each in features)):
            raise DataError(
                f"With an encoder, feature_cols is a plain list of raw columns, not {features}."
            )
        check_columns(encoding, names_in(features))
    if encoding.codes is not None:
        features = list(encoding.names)
    return dataclasses.replace(selection, features=features, rest=features is None, apart=True)


def check_columns(encoding: Encoding, names: list[str]) -> None:
    """Raise unless these feature columns match the encoder's declared or fitted columns."""
    if encoding.codes is not None:
        if differing := sorted(set(names) ^ set(encoding.names)):
            raise DataError(
                f"feature_cols differs in {', '.join(map(repr, differing))} from the columns that "
                "the encoder was fitted on. Leave feature_cols out, or fit a new encoder."
            )
        return
    if not names:
        raise DataError("The data has no column but the labels and the weights. Add features.")
    for name, kind in encoding.given.items():
        for each in filter(None, (name, kinds.owner(name, kind))):
            if each not in names:
                raise DataError(
                    f"The encoder's columns name {each!r}, which is not among the features. "
                    f"{suggest(each, names)}"
                )


def fitted(findings: Findings) -> Encoding:
    """Return the fitted encoding. If it was fitted already, only its labels are updated."""
    request = findings.request
    summaries = findings.summaries
    all_value_stats = findings.all_value_stats
    if not any(each.rows for each in summaries.values()):
        raise DataError("The data has no rows to fit the encoder on. Check its source and filters.")
    labels = _labels(findings)
    if request.encoding.codes is not None:
        return dataclasses.replace(request.encoding, labels=labels)
    names = sorted(set(summaries) - set(request.labels), key=lambda n: (summaries[n].place, n))
    check_columns(request.encoding, names)
    rows = max(each.rows for each in summaries.values())
    codes = {}
    for name in names:
        summary = summaries[name]
        if summary.fields and summary.rows == rows:
            codes[name] = _fitted_sequence(findings, name)
        else:
            codes[name] = fitted_column(request, name, summary, all_value_stats.get(name), rows)
    vocabularies = {}
    for code in codes.values():
        if code.owner == code.name:
            value_stats = all_value_stats.get(code.name)
            vocabularies[code.name] = value_stats.vocabulary if value_stats else Vocabulary.empty()
        elif code.owner and codes[code.owner].owner != code.owner:
            raise DataError(
                f"Column {code.name!r} shares the vocabulary of {code.owner!r}, which has none of "
                f"its own. Add {code.owner!r}: Categorical() to the encoder's columns."
            )
        if doubt := _doubt(request, code, summaries[code.name], all_value_stats.get(code.name)):
            warn(f"Column {code.name!r} {doubt}")
    defaults = [code.kind for code in codes.values() if code.name not in request.encoding.given]
    encoding = dataclasses.replace(
        request.encoding,
        codes=tuple(codes.values()),
        vocabularies=vocabularies,
        labels=labels,
        for_builtin_model=any(isinstance(kind, Text | Vector) for kind in defaults),
    )
    by_name = {code.name for code in encoding.others}
    for code in encoding.fitted:
        # A column with a pretrained model is among the others only once it holds that.
        if code.name in _RESERVED and (code.name in by_name or code.codec.model):
            raise DataError(
                f"Column {code.name!r} has the name of one of forward's own arguments. Rename it."
            )
    return encoding


def _fitted_sequence(findings: Findings, name: str) -> FittedColumn:
    """Return a column of events, with each field fitted as a column is."""
    summary = findings.summaries[name]
    kind = findings.request.encoding.given.get(name, Sequence())
    assert isinstance(kind, Sequence)
    for each in summary.types:
        if not sequence.holds_events(values.family(each)):
            raise DataError(
                f"Column {name!r} holds events in some rows and {each} in others. Give all its "
                "rows one type."
            )
    for taken in findings.summaries.keys() & {sequence.ids_name(name), *summary.fields}:
        raise DataError(f"Column {taken!r} has a name that the events of {name!r} need. Rename it.")
    own_names = {each: sequence.own_name(name, each) for each in sorted(summary.fields)}
    for each in kind.columns or ():
        if each not in own_names.values():
            raise DataError(
                f"The Sequence of column {name!r} names the field {each!r}, which its events lack. "
                f"{suggest(each, list(own_names.values()))}"
            )
    fields = tuple(_fitted_field(findings, name, each) for each in own_names)
    vocabularies = {}
    for field in fields:
        if field.owner is not None:
            value_stats = findings.all_value_stats.get(field.name)
            vocabularies[field.name] = value_stats.vocabulary if value_stats else Vocabulary.empty()
    held = pa.list_(pa.struct([(own_names[each.name], each.type) for each in fields]))
    (longest,) = max(summary.shapes)
    events = FittedEvents(min(longest, kind.length), fields, vocabularies)
    return FittedColumn(name, kind, held, summary.rows, summary.nulls, events=events)


def _fitted_field(findings: Findings, column: str, name: str) -> FittedColumn:
    """Return the field ``name`` of a column of events."""
    request = findings.request.for_fields
    summaries = findings.summaries[column].fields
    events = max(each.rows for each in summaries.values())
    if summaries[name].rows < events:
        raise DataError(f"Some shards lack the field {name!r}. Add it, with null for no value.")
    value_stats = findings.all_value_stats.get(name)
    own_name = sequence.own_name(column, name)
    try:
        field = fitted_column(request, name, summaries[name], value_stats, events)
    except DataError as error:
        raise DataError(
            f"{error} It is a field, so its kind goes into "
            f"columns={{{column!r}: Sequence(columns={{{own_name!r}: ...}})}}."
        ) from None
    if field.nulls == events:
        warn(f"The field {name!r} has no value in any training event, so the model ignores it.")
    is_default = name not in request.encoding.given and own_name != sequence.AGE
    if is_default and field.kind == Numeric() and _looks_like_id(field, summaries[name]):
        warn(
            f"The field {name!r} has a different whole number in nearly every event. If it is an "
            "id, drop it from the events. If it is a quantity, pass "
            f"columns={{{column!r}: Sequence(columns={{{own_name!r}: Numeric()}})}}."
        )
    return field


def _is_unique(code: FittedColumn, summary: Summary) -> bool:
    return summary.distinct_integers > 0.95 * (code.rows - code.nulls)


def _looks_like_id(code: FittedColumn, summary: Summary) -> bool:
    return _is_unique(code, summary) and code.rows - code.nulls >= 100


def label_samples(findings: Findings) -> tuple[LabelSample, ...]:
    """Return the scale and some values of each label, or nothing if any is not made of numbers."""
    samples = []
    for name in findings.request.labels:
        summary = findings.summaries[name]
        if len(summary.shapes) != 1 or not summary.histogram.total:
            return ()
        spread = summary.histogram.spread()
        label = Label(name, math.prod(*summary.shapes), spread.mean, spread.deviation)
        some = summary.histogram.sample(_SAMPLED_LABELS)
        samples.append(LabelSample(label, summary.histogram.total, some))
    return tuple(samples)


def _labels(findings: Findings) -> tuple[Label, ...]:
    """Return the labels as the encoding stores them."""
    labels = [each.label for each in label_samples(findings)]
    if findings.request.raw_labels:
        return tuple(labels)
    return tuple(dataclasses.replace(each, mean=0.0, deviation=1.0) for each in labels)


def _read_text(
    request: EncoderFitRequest,
    name: str,
    text: TextStats,
    value_stats: ValueStats | None,
    rows: int,
) -> FittedColumn | None:
    """Return a column of text as one of numbers or times, if all its values are such."""
    held = pa.string()
    if text.numbers is not None and text.numbers.total:
        if value_stats is not None and not text_stats.is_quantity(name, value_stats):
            return None
        nulls = rows - text.numbers.total
        return FittedColumn(name, Numeric(), held, rows, nulls, text.numbers.spread())
    if text.times is not None and text.times.total:
        kind = Calendar(request.zone_for(held))
        nulls = rows - text.times.total
        spread = text.times.spread()
        seen = SeenTimes.of(text.times, request.encoding.train_unseen)
        return FittedColumn(
            name, kind, held, rows, nulls, spread, only_dates=text.only_dates, seen=seen
        )
    return None


def _is_free_text(name: str, summary: Summary, value_stats: ValueStats | None) -> bool:
    """Whether a column becomes ``Text`` by default. Only for orca's models are words counted."""
    if summary.text is None or summary.words is None or value_stats is None or name in _RESERVED:
        return False
    return text_stats.is_free_text(value_stats, summary.words.texts)


def fitted_column(
    request: EncoderFitRequest,
    name: str,
    summary: Summary,
    value_stats: ValueStats | None,
    rows: int,
) -> FittedColumn:
    """Choose a column's kind from its summary, and return the fitted column."""
    if summary.rows < rows:
        raise DataError(f"Some shards lack the column {name!r}. Add it, or name the feature_cols.")
    held = values.common_type(name, summary.types or sorted(summary.declared, key=str)[:1])
    kind, *others = {request.kind(name, held, marked) for marked in summary.marked}
    if others:
        raise DataError(f"Column {name!r} is a category in some shards only. Give it one dtype.")
    if summary.text is not None and (
        code := _read_text(request, name, summary.text, value_stats, rows)
    ):
        return code
    if _is_free_text(name, summary, value_stats):
        kind = Text()
    shapes = sorted(summary.shapes)
    codec = codec_of(kind)
    if codec.counts_words:
        counted = summary.words or WordCounts.of(pa.nulls(0, pa.string()))
        return FittedColumn(name, kind, held, rows, summary.nulls, words=counted.fitted())
    if name not in request.encoding.given:
        kind = codec.sized_for(shapes)
        codec = codec_of(kind)
    spread = summary.histogram.spread() if codec.gives_number else None
    regular = len(shapes) == 1 and arrays.number_dtype(held) is not None
    shape = shapes[0] if codec.passes_through and regular else None
    seen = SeenTimes.of(summary.histogram, request.encoding.train_unseen) if codec.zone else None
    column = FittedColumn(name, kind, held, rows, summary.nulls, spread, shape, seen=seen)
    if codec.scales_places and summary.nulls < rows:
        shape = vector.shape_of(name, held, shapes)
        assert summary.places is not None
        return dataclasses.replace(column, shape=shape, places=summary.places.fitted())
    return dataclasses.replace(column, magnitude=summary.magnitude)


def _doubt(
    request: EncoderFitRequest, code: FittedColumn, summary: Summary, value_stats: ValueStats | None
) -> str | None:
    """Return a warning if a column looks wrong, or raise. A kind that the user chose is trusted."""
    name = code.name
    present = code.rows - code.nulls
    if not present:
        return "has no value in any training row, so the model ignores it. Fill it, or drop it."
    if name in request.encoding.given:
        return None
    if code.kind == Numeric():
        if summary.text is not None and summary.text.may_be_codes:
            return (
                "is text of whole numbers that all have the same length, and is read as a "
                f"quantity. If they are codes, pass columns={{{name!r}: Categorical()}}. If not, "
                "Numeric() says so."
            )
        if _is_unique(code, summary) and _OLD_INDEX.fullmatch(name):
            raise DataError(
                f"Column {name!r} numbers the rows, as reset_index leaves it, and their order may "
                "give the labels away. Drop it, or to use it pass "
                f"columns={{{name!r}: Numeric()}} to the encoder."
            )
        if _looks_like_id(code, summary):
            return (
                "has a different whole number in nearly every row. If it is an id, leave it out "
                f"of feature_cols. If it is a quantity, pass columns={{{name!r}: Numeric()}}."
            )
    if not (code.kind == Categorical() and value_stats and pa.types.is_string(code.type)):
        return None
    if summary.text is not None and (doubt := text_stats.doubt(name, summary.text, value_stats)):
        return doubt
    sample = [each for each in value_stats.sample.column(0).to_pylist() if each.strip()]
    if present >= 20 and value_stats.distinct > 0.9 * value_stats.total:
        return (
            "has a different value in nearly every row, so a model can learn little from it. "
            f"If it is free text, pass columns={{{name!r}: Text()}}. If not, leave it out of "
            "feature_cols, or hand it to preprocess as a Passthrough()."
        )
    known = value_stats.vocabulary.values[:1000].to_pylist()
    if pair := values.twins([*known, *_without_respelled(name, sample, value_stats.vocabulary)]):
        return (
            f"has the values {pair[0]!r} and {pair[1]!r}, which differ only in how they are typed, "
            f"and are encoded apart. Spell them alike, or pass columns={{{name!r}: Categorical()}}."
        )
    if not value_stats.common.num_rows:
        return (
            f"has no value that occurs {request.limits(name).min_count} times, so all get the same "
            "id. Lower the encoder's min_count."
        )
    return None


def _without_respelled(name: str, texts: list[str], vocabulary: Vocabulary) -> list[str]:
    """Drop the texts that lenient matching maps to a known value with another spelling."""
    column = pa.array(texts, pa.string())
    as_spelled = vocabulary.ids(name, column) == vocabulary.lenient_ids(name, column)
    return list(itertools.compress(texts, as_spelled))
