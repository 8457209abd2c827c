"""Remove credentials from text, since a library's error message may quote them."""

import os
import re
from collections.abc import Mapping

from tasks.common.formatting import ANSI_STYLE_PATTERN, remove_control_characters

REDACTED = "***"
SECRET_NAME_PATTERN = re.compile(
    r"(password|passphrase|secret|token|_key|key_id|auth_string|connection_string)$", re.IGNORECASE
)
URL_USER_PATTERN = re.compile(r"://\S*@")  # greedy, since a password may contain `/` or `@`
URL_QUERY_PATTERN = re.compile(r"(://[^\s?]*)\?[^\s)\"']*")


def redact_credentials(text: str, options: Mapping[str, object] | None = None) -> str:
    """Return `text` on one line, without the user and the query of any URL, and without secrets.

    A secret is the value of an environment variable or of an entry of `options` whose name matches
    `SECRET_NAME_PATTERN`.
    """
    secret_values = {
        str(value)
        for name, value in [*os.environ.items(), *(options or {}).items()]
        if value and SECRET_NAME_PATTERN.search(name)
    }
    text = ANSI_STYLE_PATTERN.sub("", text)
    for value in sorted(secret_values, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", REDACTED, text)
    text = URL_QUERY_PATTERN.sub(r"\1", URL_USER_PATTERN.sub("://", text))
    return " ".join(remove_control_characters(text).split())
