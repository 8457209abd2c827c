import json

import pytest

from plantmodels.common.errors import PlantlabError
from tasks.runs.state_store import FORMAT_VERSION, FlowStateStore


def test_state_from_a_later_release_is_rejected(tmp_path):
    (tmp_path / "flow.json").write_text(json.dumps({"format": FORMAT_VERSION + 1}))

    with pytest.raises(PlantlabError, match="upgrade plantlab"):
        FlowStateStore(tmp_path)
