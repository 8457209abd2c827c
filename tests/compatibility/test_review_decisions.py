"""The unsaved decisions of `plantlab review`, in their stored format 1."""

import json

import pytest

from plantmodels.common.errors import PlantlabError
from tasks.common.workspace import Workspace
from tasks.labeling.decisions import Decision, edit_draft, load_draft

FORMAT_1 = {
    "format": 1,
    "decisions": {"hash a": {"action": "label", "labels": ["scab"], "base_label": "rust"}},
    "new_classes": ["scab"],
    "class_order": ["rust", "scab"],
    "checked_labels": {"hash b": "rust"},
}


@pytest.fixture
def path(tmp_path):
    return Workspace(tmp_path).get_state_directory("retraining") / "decisions.json"


def test_format_1_is_saved_as_it_was_read(tmp_path, path):
    path.write_text(json.dumps(FORMAT_1))
    with edit_draft(Workspace(tmp_path)) as draft:
        assert draft.decisions == {"hash a": Decision("label", ("scab",), "rust")}
    assert json.loads(path.read_text()) == FORMAT_1


@pytest.mark.parametrize(("text", "message"), [('{"format": 2}', "upgrade"), ("{", "damaged")])
def test_later_or_damaged_file_is_refused(tmp_path, path, text, message):
    path.write_text(text)
    with pytest.raises(PlantlabError, match=message):
        load_draft(Workspace(tmp_path))
