"""Prefect tasks, and the layers around DVC, Ray and MLflow that they are built from."""

from pkgutil import extend_path

from plantmodels.common.memory import reduce_full_gc_frequency
from tasks.common.environment import move_mlflow_credentials_to_variables, set_default_variables
from tasks.common.logs import configure_logging

# The libraries read their variables when imported, and this package is imported before them.
set_default_variables()
move_mlflow_credentials_to_variables()
reduce_full_gc_frequency()
configure_logging()

# A user's own directory of this name, with no __init__.py, stays importable beside this package.
__path__ = extend_path(__path__, __name__)
