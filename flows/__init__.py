"""Prefect flows, which only sequence tasks, and their deployments.

A deployed flow's optional parameters default to empty values. For a default of None, Prefect's run
form would hide the input behind a click.
"""

from pkgutil import extend_path

import tasks  # noqa: F401 (sets the libraries' variables before a flow imports Prefect)

# A user's own directory of this name, with no __init__.py, stays importable beside this package.
__path__ = extend_path(__path__, __name__)
