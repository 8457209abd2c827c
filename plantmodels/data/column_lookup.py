"""Find one of the user's columns by the name that a command was given."""

from collections.abc import Iterable

from plantmodels.common.errors import PlantlabError, format_suggestion
from plantmodels.data.labels.names import get_canonical_name
from plantmodels.data.manifest import ImageRecord


def resolve_column_name(name: str, records: Iterable[ImageRecord]) -> str:
    """Return the spelling of the column `name` in `records`, or raise if none of them has it."""
    column_names = {column for record in records for column, _ in record.columns}
    stored_name = get_canonical_name(name, column_names)
    if stored_name in column_names:
        return stored_name
    remedy = "they have no column besides their labels. A --labels sheet can add some."
    if column_names:
        remedy = format_suggestion(name, column_names)
    raise PlantlabError(f"No photo has the column '{name}'; {remedy}")
