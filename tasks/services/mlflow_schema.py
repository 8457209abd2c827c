"""Check the schema revision of an MLflow database, and create or migrate one that plantlab owns."""

import logging
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import mlflow
import sqlalchemy
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from mlflow.db import commands as database_commands

from plantmodels.common.errors import DISK_FULL_MESSAGE, PlantlabError, is_disk_full
from plantmodels.common.files import write_atomically
from tasks.common.formatting import format_error

logger = logging.getLogger(__name__)

LOCK_TIMEOUT_SECONDS = 60


@cache
def list_revisions() -> list[str]:
    """Return the schema revisions that the installed MLflow knows, newest first."""
    scripts = ScriptDirectory(Path(mlflow.__file__).parent / "store" / "db_migrations")
    return [script.revision for script in scripts.walk_revisions()]


def redact_uri(uri: str) -> str:
    """Return a database URI without its password, which may also be a query parameter."""
    return sqlalchemy.make_url(uri).set(query={}).render_as_string(hide_password=True)


@contextmanager
def open_transaction(uri: str) -> Iterator[sqlalchemy.Connection]:
    """Connect to the database at `uri` without MLflow, which may migrate it on connecting."""
    options = {"timeout": LOCK_TIMEOUT_SECONDS} if uri.startswith("sqlite") else {}
    try:
        engine = sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool, connect_args=options)
    except ModuleNotFoundError as error:
        raise PlantlabError(
            f"The MLflow database {redact_uri(uri)} needs the driver '{error.name}'; install it, "
            "or name an installed one in the URI, as in postgresql+psycopg2://."
        ) from None
    try:
        with engine.begin() as connection:
            yield connection
    except sqlalchemy.exc.DBAPIError as error:
        if is_disk_full(error):
            raise PlantlabError(DISK_FULL_MESSAGE) from error
        cause = str(error.orig).strip().partition("\n")[0]
        raise PlantlabError(
            f"The MLflow database {redact_uri(uri)} cannot be used ({cause}); check its address, "
            "its permissions and that it is intact."
        ) from None


def read_revision(uri: str) -> str | None:
    """Return the database's schema revision, or None if it has no schema."""
    with open_transaction(uri) as connection:
        return MigrationContext.configure(connection).get_current_revision()


def validate_current_schema(uri: str) -> None:
    """Refuse an external database that the installed MLflow would have to migrate.

    Migrating it would lock out everyone who uses it with an older MLflow.
    """
    url = sqlalchemy.make_url(uri)
    if url.get_backend_name() == "sqlite" and not os.access(url.database or "", os.F_OK):
        return  # MLflow creates it, with its directory
    revision = read_revision(uri)
    if revision is None:
        return
    _validate_known_revision(uri, revision)
    if revision != list_revisions()[0]:
        raise PlantlabError(
            f"The MLflow database {redact_uri(uri)} has schema {revision}, and MLflow "
            f"{mlflow.__version__} needs {list_revisions()[0]}. Others may share it, so it was not "
            "changed. Back it up and run `mlflow db upgrade URI` once all its users have this "
            "MLflow, or install the version that they use."
        )


def create_schema(path: Path) -> None:
    """Create an SQLite database with the current schema at `path`, which the caller must sync.

    MLflow runs every migration, and by default SQLite syncs each statement to disk.
    """

    def disable_sync(connection: object, _: object) -> None:
        if not isinstance(connection, sqlite3.Connection):
            return
        _, _, database_file = connection.execute("PRAGMA database_list").fetchone()
        if Path(database_file).resolve() == path.resolve():  # other threads may be connecting too
            connection.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY;")

    sqlalchemy.event.listen(sqlalchemy.Engine, "connect", disable_sync)
    try:
        mlflow.MlflowClient(f"sqlite:///{path}")
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "connect", disable_sync)


def migrate_database(path: Path) -> None:
    """Bring the SQLite database at `path` to the current schema, and keep a backup beside it.

    A copy is migrated, then written back in one transaction. A kill therefore leaves the old
    schema or the new, and a running server keeps a valid connection. The caller holds the lock of
    `mlflow_store.create_lock`.
    """
    uri = f"sqlite:///{path}"
    revision = read_revision(uri)
    if revision == list_revisions()[0]:
        return
    if revision:
        _validate_known_revision(uri, revision)
    backup_path = _get_unused_backup_path(path, revision)
    working_directory = path.with_name("migration")
    shutil.rmtree(working_directory, ignore_errors=True)  # left by a killed migration
    working_directory.mkdir()
    try:
        _migrate_through_copy(path, working_directory / path.name, backup_path)
    except Exception as error:
        if is_disk_full(error):
            raise PlantlabError(DISK_FULL_MESSAGE) from error
        cause = format_error(error).partition("\n")[0]
        raise PlantlabError(
            f"Migrating {path} from schema {revision} for MLflow {mlflow.__version__} failed "
            f"({cause}), and it is unchanged. Run `plantlab down` and try again, or install the "
            "MLflow version that wrote it."
        ) from error
    finally:
        shutil.rmtree(working_directory, ignore_errors=True)
    logger.info(
        "Migrated the MLflow database for MLflow %s; the backup is %s. If `plantlab up` is "
        "running, run `plantlab down` and start it again.",
        mlflow.__version__,
        backup_path,
    )


def migrate_server_database(uri: str) -> None:
    """Bring the database of the team stack's MLflow server to the current schema, in place.

    Only that server connects to it, so no client is locked out. On Postgres the migration is one
    transaction. A database with no schema is left for the server to create.
    """
    revision = read_revision(uri)
    if revision is None or revision == list_revisions()[0]:
        return
    _validate_known_revision(uri, revision)
    try:
        database_commands.main(["upgrade", uri], standalone_mode=False)
    except Exception as error:
        cause = format_error(error).partition("\n")[0]
        raise PlantlabError(
            f"Migrating the MLflow database {redact_uri(uri)} from schema {revision} for MLflow "
            f"{mlflow.__version__} failed ({cause}); remove the cause, or run the previous image."
        ) from error
    logger.info(
        "Migrated the MLflow database %s from schema %s to %s.",
        redact_uri(uri),
        revision,
        list_revisions()[0],
    )


def _migrate_through_copy(path: Path, copy_path: Path, backup_path: Path) -> None:
    with closing(sqlite3.connect(path, timeout=LOCK_TIMEOUT_SECONDS)) as database:
        # The lock lasts until the connection closes, so no write is lost to the write-back.
        database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
        _copy_database(database, copy_path)
        database_commands.main(["upgrade", f"sqlite:///{copy_path}"], standalone_mode=False)
        with write_atomically(backup_path) as temporary_path:
            _copy_database(database, temporary_path)
        with closing(sqlite3.connect(copy_path)) as migrated:
            migrated.backup(database)


def _copy_database(source: sqlite3.Connection, destination_path: Path) -> None:
    with closing(sqlite3.connect(destination_path)) as destination:
        source.backup(destination)


def _get_unused_backup_path(path: Path, revision: str | None) -> Path:
    directory = path.with_name("backups")
    index = 1
    while (directory / f"{path.stem}-{revision}-{index}.db").exists():
        index += 1
    return directory / f"{path.stem}-{revision}-{index}.db"


def _validate_known_revision(uri: str, revision: str) -> None:
    if revision not in list_revisions():
        raise PlantlabError(
            f"The MLflow database {redact_uri(uri)} has schema {revision}, which is newer than "
            f"MLflow {mlflow.__version__} can read, so it was not changed; upgrade mlflow."
        )
