import io
import logging
from contextlib import redirect_stderr

import pytest

from plantmodels.common.errors import PlantlabError
from tasks.common.console import write_csv
from tasks.common.formatting import format_duration, format_error, get_last_traceback_line
from tasks.common.logs import LOGGER_NAMES, configure_logging


def test_csv_escapes_formulas_but_not_negative_numbers():
    file = io.StringIO()
    write_csv(file, ["a", "b"], [["=1+1", -1]])
    assert file.getvalue() == "a,b\n'=1+1,-1\n"


@pytest.mark.parametrize("package", LOGGER_NAMES)
def test_log_record_reaches_the_current_stderr_once(package):
    configure_logging()
    logger = logging.getLogger(f"{package}.example")
    with redirect_stderr(io.StringIO()) as stderr:
        logger.debug("hidden")
        logger.info("Read %s.", "[bold]a\x1b[2J\n.jpg")
    assert stderr.getvalue() == "Read [bold]a [2J .jpg.\n"


def test_formatted_error_has_no_url_credentials():
    error = OSError("cannot reach http://user:secret@127.0.0.1/api")
    assert format_error(error) == "OSError: cannot reach http://127.0.0.1/api"


def test_last_traceback_line_omits_the_plantlab_error_class():
    class_name = f"{PlantlabError.__module__}.PlantlabError"
    traceback_text = f"\x1b[36mTraceback\x1b[39m\n  File x\n{class_name}: lr is too high.\n"
    assert get_last_traceback_line(traceback_text) == "lr is too high."


@pytest.mark.parametrize(("seconds", "expected"), [(119, "119 s"), (120, "2 min"), (7200, "2.0 h")])
def test_duration_unit_changes_at_two(seconds, expected):
    assert format_duration(seconds) == expected
