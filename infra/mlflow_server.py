"""The MLflow container's entry point: migrates the database, then runs `mlflow server`.

The arguments are those of `mlflow server`, which by itself migrates an older schema only if a table
is missing, and refuses any other.
"""

import argparse
import sys

from mlflow.cli import cli

from plantmodels.common.errors import PlantlabError
from tasks.services.mlflow_schema import migrate_server_database


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--backend-store-uri", required=True)
    arguments, _ = parser.parse_known_args()
    try:
        migrate_server_database(arguments.backend_store_uri)
    except PlantlabError as error:
        sys.exit(str(error))
    cli.main(["server", *sys.argv[1:]], prog_name="mlflow")


if __name__ == "__main__":
    main()
