"""What must be true of a column for a build to go ahead."""

from datetime import date, datetime

from pydantic import Field

from featurestore.definitions.validation import StrictModel

Bound = int | float | datetime | date


class Checks(StrictModel):
    """Conditions on one column. A failure stops the build. NULLs fail only `not_null` and `max_missing`."""

    not_null: bool = Field(False, description="No value is missing.")
    unique: bool = Field(False, description="No value appears twice.")
    min: Bound | None = Field(None, description="The least value allowed.")
    max: Bound | None = Field(None, description="The greatest value allowed.")
    allowed: tuple[bool | int | float | str, ...] | None = Field(None, description="The only values allowed.")
    max_missing: float | None = Field(None, ge=0, le=1, description="The largest share of rows that may be missing.")
