import pytest

from plantmodels.data.labels.columns import Column
from plantmodels.data.labels.extra_columns import select_extra_columns


@pytest.mark.parametrize(
    "header",
    [
        *("farmerPhone", "farmerphone", "contactEmail", "E-mail", "phone2", "farmerTel"),
        *("decimalLatitude", "GPSLatitude", "GPSLat", "long", "site_long", "lat/lon"),
        *("annotatorId", "expert", "Rater 2", "reviewer_name", "createdAt"),
    ],
)
def test_private_or_bookkeeping_column_is_not_stored(header):
    assert select_extra_columns([Column(0, header, ["7"])], []).values == {}


@pytest.mark.parametrize(
    "header", ["expert_severity", "long_lesions", "inoculation", "smartphone", "plate"]
)
def test_column_that_describes_the_image_is_stored(header):
    assert select_extra_columns([Column(0, header, ["7"])], []).values == {header: ["7"]}
