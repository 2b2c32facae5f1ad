"""Checks a DataFrame's schema, and selects a call's columns in the JVM."""

import dataclasses
import inspect
from collections import defaultdict
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import Column, DataFrame, functions, types
from pyspark.sql.pandas.types import to_arrow_type

from orca._arrow import column_order
from orca._arrow.encoding.task import require_scalar
from orca._arrow.selection import Finder, Selection, names_in
from orca._arrow.transport.output_files import Output
from orca._batches.binding import needs_preprocess
from orca._model.settings import Recipe, Settings
from orca._runtime.cluster.spark_jobs import by_position
from orca._runtime.cluster.spark_session import setting
from orca.errors import DataError

# With at least this many scalar columns of one type, Spark transfers them faster as one array.
_PACK_FROM = 4
_NUMBERS = (types.NumericType, types.BooleanType, types.NullType)


@dataclass(frozen=True)
class Projection:
    """The Spark column expressions that a call needs, and their names."""

    # The user's DataFrame with its columns named by position.
    frame: DataFrame
    columns: list[Column]
    # The columns' names after conversion to Arrow.
    names: list[str]
    selection: Selection
    # Whether the values of an ML vector are reordered to match the order in training.
    reorders: bool = False

    def select(self) -> DataFrame:
        """Return a DataFrame of only these columns."""
        return self.frame.select(*(each.alias(f"s{i}") for i, each in enumerate(self.columns)))


def _children(kind: types.DataType) -> list[tuple[str, types.DataType]]:
    fields = kind.fields if isinstance(kind, types.StructType) else []
    return [(field.name, field.dataType) for field in fields]


def _is_numeric(kind: types.DataType) -> bool:
    if type(kind).__name__ in ("VectorUDT", "MatrixUDT"):
        return True
    while isinstance(kind, types.ArrayType):
        kind = kind.elementType
    return isinstance(kind, _NUMBERS)


def arrow_type(kind: types.DataType) -> pa.DataType:
    """Return the Arrow type for a Spark type. Newer pyspark needs a time zone for timestamps."""
    zoned = "timezone" in inspect.signature(to_arrow_type).parameters
    return to_arrow_type(kind, timezone="UTC") if zoned else to_arrow_type(kind)


def _arrow_type(name: str, kind: types.DataType, argument: str = "feature_cols") -> pa.DataType:
    try:
        return arrow_type(kind)
    except TypeError:
        raise DataError(
            f"Column {name!r} is of type {kind.simpleString()}, which Spark cannot hand over. "
            f"Cast it, or leave it out of {argument}."
        ) from None


def _column(path: list[str]) -> Column:
    column = functions.col(path[0])
    for child in path[1:]:
        column = column.getField(child)
    return column


def _array(paths: list[list[str]]) -> Column:
    if any(len(path) > 1 for path in paths):
        return functions.array(*map(_column, paths))
    # One call to the JVM instead of several a column. These names are positions, not the user's.
    return functions.expr(f"array({', '.join(path[0] for path in paths)})")


def kept_columns(df: DataFrame, output: Output) -> dict[str, Column]:
    """Return the columns to copy to the output files, as expressions on ``by_position(df)``."""
    fields = _children(df.schema)
    kept = {}
    for name, place in output.kept(Finder(fields, _children)).items():
        path, kind = _follow(fields, place)
        _arrow_type(name, kind, "keep_cols")
        kept[name] = _column(path)
    return kept


def cached_columns(df: DataFrame, columns: list[str] | None) -> dict[int, str]:
    """Return the names of the columns that a WorkerCache keeps, by position."""
    find = Finder(fields := _children(df.schema), _children)
    places = sorted({find(name)[0] for name in columns} if columns else range(len(fields)))
    for place in places:
        _arrow_type(*fields[place], "the WorkerCache's columns")
    return {place: fields[place][0] for place in places}


def _follow(
    fields: list[tuple[str, types.DataType]], place: list[int]
) -> tuple[list[str], types.DataType]:
    """Return the path of names and the type of the nested field at the indices ``place``."""
    path = [f"c{place[0]}"]
    kind = fields[place[0]][1]
    for step in place[1:]:
        child, kind = _children(kind)[step]
        path.append(child)
    return path, kind


def slot_names(field: types.StructField) -> list[str] | None:
    """Return the name of each value of an ML vector, if Spark's metadata has them all."""
    notes = field.metadata.get("ml_attr", {})
    slots = [slot for group in notes.get("attrs", {}).values() for slot in group]
    names = {slot["idx"]: slot["name"] for slot in slots if "name" in slot}
    if not names or len(names) != notes.get("num_attrs"):
        return None
    return [names[index] for index in range(len(names))]


def reordered(vector: Column, places: list[int]) -> Column:
    """Return an ML vector made of the values of ``vector`` at the indices ``places``."""
    from pyspark.ml.functions import array_to_vector, vector_to_array

    values = vector_to_array(vector)
    chosen = array_to_vector(functions.array(*(values[place] for place in places)))
    return functions.when(vector.isNotNull(), chosen)


def _check_assembled(df: DataFrame, selection: Selection, find: Finder[types.DataType]) -> None:
    """Raise if a VectorAssembler has put the labels among the features."""
    fields = df.schema.fields
    paths = map(find, names_in(selection.labels))
    labels = [fields[path[0]].name for path in paths if len(path) == 1]
    for name in names_in(selection.features) if labels else ():
        slots = set(slot_names(fields[find(name)[0]]) or ())
        if slots > set(labels):
            raise DataError(
                f"The label {labels[0]!r} is among the values of the vector {name!r}, so the model "
                "would be told the answer. Leave it out of the VectorAssembler's inputCols."
            )


def project(df: DataFrame, selection: Selection, recipe: Recipe, settings: Settings) -> Projection:
    """Return the Projection of the selected columns, after checking their types.

    Scalar features of one type are packed into an array, which Spark transfers faster.
    """
    frame = by_position(df)
    fields = _children(df.schema)
    exact = setting(df.sparkSession, "spark.sql.caseSensitive", "false").lower() == "true"
    paths = {}
    packable = defaultdict(list)
    find = Finder(fields, _children, exact)
    selection = selection.completed(find)
    _check_assembled(df, selection, find)
    features = set(names_in(selection.features))
    labels = set(names_in(selection.labels))
    dense = (set() if recipe.preprocess or recipe.encoding else features) | (
        set() if recipe.preprocess_labels or recipe.classifies else labels
    )
    # The types of columns that must be numeric and are not: features under False, others True.
    foreign: dict[bool, dict[str, str]] = {False: {}, True: {}}
    for name in selection.names:
        path, kind = _follow(fields, find(name))
        if (name in dense or name == selection.weight) and not _is_numeric(kind):
            foreign[name not in features][name] = kind.simpleString()
        if recipe.encoding is not None and name in features:
            recipe.encoding.check_type(name, _arrow_type(name, kind))
        elif recipe.classifies and name in labels:
            require_scalar(name, _arrow_type(name, kind))
        paths[name] = path
        alone = name not in labels and name not in selection.extra_columns and name in dense
        scalar = isinstance(kind, types.NumericType | types.BooleanType)
        if alone and scalar and isinstance(settings.handle_invalid, str):
            packable[kind.simpleString()].append(name)
    for label, kinds in foreign.items():
        if kinds:
            raise needs_preprocess(kinds, label)
    groups = (members for members in packable.values() if len(members) >= _PACK_FROM)
    packed = {f"<packed {index}>": members for index, members in enumerate(groups)}
    arrays = {name: _array([paths.pop(each) for each in packed[name]]) for name in packed}
    columns = {name: _column(path) for name, path in paths.items()} | arrays
    slots = dict(selection.slots)
    reorders = False
    schema = df.schema
    for name in paths:
        if given := slot_names(schema.fields[find(name)[0]]):
            if places := column_order.places_of(name, given, slots.setdefault(name, given)):
                columns[name] = reordered(columns[name], places)
                reorders = True
    selection = dataclasses.replace(selection, packed=packed, slots=slots)
    return Projection(frame, list(columns.values()), list(columns), selection, reorders)
