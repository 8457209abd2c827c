"""What a flow prints also reaches its log in Prefect, which `deployment run --watch` shows."""

from rich.text import Text

from tasks.common.console import print_lines, print_table
from tests.support.waiting import wait_until

MARKUP = "[/leaves] [link=http://example.org]spot"


def test_printed_results_are_logged_as_literal_text(empty_workspace, prefect_server, capsys):
    with empty_workspace.activate(use_prefect=True):
        from prefect import flow
        from prefect.runtime import flow_run

        @flow
        def print_results():
            print_table(["Class", "F1"], [[MARKUP, "99.5"]])
            print_lines([f"Report: {MARKUP}", ""])
            return flow_run.id

        query = {"logs": {"flow_run_id": {"any_": [print_results()]}}}

    def read_rendered_log():
        entries = prefect_server.post_json("/logs/filter", query)
        text = "\n".join(Text.from_markup(entry["message"]).plain for entry in entries)
        return text if "Report" in text else None

    for text in (wait_until(read_rendered_log), capsys.readouterr().out):
        assert text.count(MARKUP) == 2
        assert "99.5" in text
