"""The dataset's history under git and DVC operations, and across clones."""

import random
import shutil

import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.data import edits
from plantmodels.data.manifest import EXCLUDED
from tasks.common.workspace import Workspace
from tasks.datasets.transactions import start_new_dataset
from tasks.storage import dvc
from tests.support.dataset_harness import CLASSES, DatasetHarness, write_images
from tests.support.s3_server import BUCKET


def get_splits(manifest):
    return {record.sha256: record.split for record in manifest.all_records}


@pytest.fixture
def create_batch(tmp_path):
    return lambda seed: write_images(tmp_path / f"batch{seed}", seed)


@pytest.fixture
def clones(tmp_path, create_batch):
    """Two clones that share a remote and a first version."""
    first = DatasetHarness.create(tmp_path / "first", tmp_path / "remote")
    first.add_source(create_batch(0))
    first.commit_to_git()
    return first, first.create_clone(tmp_path / "second")


def test_uncommitted_version_survives_checkout_pull_and_gc(tmp_path, create_batch):
    harness = DatasetHarness.create(tmp_path / "workspace")
    versions = [harness.add_source(create_batch(0))]
    harness.commit_to_git()
    versions.append(harness.add_source(create_batch(1)))

    harness.run_git("checkout", "--", ".")
    harness.run_dvc("pull")
    harness.run_dvc("gc", "--workspace", "--cloud", "--force")

    assert harness.list_version_ids() == [version.id for version in versions]
    harness.assert_versions_are_intact(versions)
    assert harness.run_git("status", "--short").stdout == ""


@pytest.mark.parametrize("is_committed", [True, False])
def test_git_clean_keeps_irreplaceable_files(tmp_path, create_batch, is_committed):
    harness = DatasetHarness.create(tmp_path / "workspace")
    version = harness.add_source(create_batch(0))
    if is_committed:
        harness.commit_to_git()
    names = (".plantlab/mlflow/mlflow.db", "inbox/rust/a.jpg", "review/photos/b.jpg")
    paths = [harness.root / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(path.name)

    harness.run_git("checkout", "--", ".")
    harness.run_git("clean", "-xfd")

    assert not harness.workspace.dataset_directory.exists()
    assert [path.read_text() for path in paths] == [path.name for path in paths]
    if not is_committed:  # params.yaml is gone too
        dvc.initialize_repository(Workspace.create(harness.root))
    assert harness.read_latest() == version
    harness.assert_versions_are_intact([version])


def test_concurrent_additions_merge_through_s3(s3_client, tmp_path, create_batch):
    first = DatasetHarness.create(tmp_path / "first", f"s3://{BUCKET}/concurrent")
    first.commit_to_git()
    second = first.create_clone(tmp_path / "second")
    versions = []
    versions.append(
        first.add_source(
            create_batch(1),
            concurrent_action=lambda: versions.append(second.add_source(create_batch(2))),
        )
    )

    merged = first.read_latest()
    assert get_splits(merged) == get_splits(versions[0]) | get_splits(versions[1])
    assert second.read_latest() == merged
    assert second.list_version_ids() == first.list_version_ids()
    first.run_dvc("gc", "--workspace", "--cloud", "--force")
    first.create_clone(tmp_path / "third").assert_versions_are_intact([*versions, merged])


def test_conflicting_labels_are_named_until_relabeled(clones, create_batch, capsys):
    first, second = clones
    record = next(record for record in first.read_latest().records if record.label == "healthy")
    first.relabel_image(
        record.sha256,
        "rust",
        concurrent_action=lambda: second.relabel_image(record.sha256, "mildew"),
    )

    assert record.path in capsys.readouterr().err
    assert record.sha256 not in {
        record.sha256 for record in second.add_source(create_batch(0)).records
    }
    assert [file.path for file in second.store.list_rejected_files()] == [record.path]
    second.relabel_image(record.sha256, "mildew")
    (resolved,) = [other for other in first.read_latest().records if other.sha256 == record.sha256]
    assert (resolved.label, resolved.split) == ("mildew", record.split)


def test_dvc_lock_merge_conflict_names_a_remedy_that_loses_nothing(clones, create_batch):
    first, second = clones
    versions = [first.add_source(create_batch(1)), second.add_source(create_batch(2))]
    first.commit_to_git()
    second.commit_to_git()
    assert second.run_git("pull", "--no-rebase", check=False).returncode

    with pytest.raises(PlantlabError, match=r"git checkout --theirs dvc\.lock"):
        second.read_latest()
    second.run_git("checkout", "--theirs", "dvc.lock")
    second.run_dvc("pull")
    assert second.read_latest() == versions[1]


def test_workspaces_that_share_a_remote_stay_apart(tmp_path, create_batch):
    harnesses = [
        DatasetHarness.create(tmp_path / team / "leaves", tmp_path / "remote") for team in "ab"
    ]
    versions = [harness.add_source(create_batch(seed)) for seed, harness in enumerate(harnesses)]
    assert [harness.read_latest() for harness in harnesses] == versions


def test_version_made_during_an_outage_reaches_the_remote_later(clones, create_batch, tmp_path):
    first, second = clones
    remote = tmp_path / "remote"
    remote.rename(tmp_path / "unmounted")
    remote.touch()
    with pytest.raises(PlantlabError, match="'team' cannot be used"):
        first.add_source(create_batch(1))
    version = first.read_latest()
    first.run_git("clean", "-xfd")
    remote.unlink()
    (tmp_path / "unmounted").rename(remote)

    assert first.read_latest() == second.read_latest() == version
    assert len(version.records) == 12


def test_clone_without_access_to_the_data_is_refused(tmp_path, create_batch):
    harness = DatasetHarness.create(tmp_path / "workspace")
    harness.add_source(create_batch(0))
    harness.commit_to_git()
    with pytest.raises(PlantlabError, match=r"dvc\.lock records a dataset that is not here"):
        harness.create_clone(tmp_path / "clone").add_source(create_batch(1))


def test_clones_with_separate_remotes_merge_once_they_share_one(tmp_path, create_batch, capsys):
    first = DatasetHarness.create(tmp_path / "first")
    first.commit_to_git()
    second = first.create_clone(tmp_path / "second")
    versions = [first.add_source(create_batch(1)), second.add_source(create_batch(2))]
    shutil.copy(first.root / "dvc.lock", second.root)
    assert second.read_latest() == versions[1]
    assert "give both clones one remote" in capsys.readouterr().err

    for harness in (first, second):
        harness.run_dvc("remote", "add", "--default", "team", str(tmp_path / "remote"))
        merged = harness.read_latest()
    assert get_splits(merged) == get_splits(versions[0]) | get_splits(versions[1])


def test_version_survives_a_reverted_remote_setting(tmp_path, create_batch):
    harness = DatasetHarness.create(tmp_path / "workspace")
    harness.add_source(create_batch(0))
    harness.commit_to_git()
    harness.run_dvc("remote", "add", "--default", "team", str(tmp_path / "remote"))
    version = harness.add_source(create_batch(1))
    harness.run_git("checkout", "--", ".")
    harness.run_git("clean", "-xfd")
    assert harness.read_latest() == version


def test_new_dataset_leaves_the_previous_one_intact(clones, create_batch):
    first, second = clones
    previous = second.add_source(create_batch(1))
    start_new_dataset(second.workspace)
    assert second.list_version_ids() == []
    version = second.add_source(create_batch(2))

    assert second.list_version_ids() == [version.id]
    assert first.read_latest() == previous
    second.run_git("checkout", "--", ".")
    assert second.read_latest() == previous


def test_batch_ids_do_not_depend_on_the_starting_version(clones, create_batch):
    first, second = clones
    versions = []
    versions.append(
        first.add_source(
            create_batch(1),
            concurrent_action=lambda: versions.append(second.add_source(create_batch(2))),
        )
    )
    batches = first.store.list_added_hashes()
    for version, other in (versions, versions[::-1]):
        assert first.store.list_added_hashes(since=version.id) == {other.id: batches[other.id]}


def test_dangling_link_to_the_cache_is_replaced(clones):
    first, _ = clones
    version = first.read_latest()
    first.run_dvc("config", "cache.type", "symlink")
    first.run_dvc("checkout", "--relink", "ingest")
    shutil.rmtree(first.root / ".dvc/cache")
    first.assert_versions_are_intact([version])


def test_deleted_shard_is_restored(clones):
    first, _ = clones
    version = first.read_latest()
    shutil.rmtree(first.workspace.dataset_directory / "shards")
    first.assert_versions_are_intact([version])


class RandomHistory:
    """Applies random operations to up to three clones, and records every reported version."""

    def __init__(self, directory, seed, has_shared_remote):
        self.directory = directory
        self.random = random.Random(seed)
        self.has_shared_remote = has_shared_remote
        remote_url = directory / "remote" if has_shared_remote else None
        self.clones = [DatasetHarness.create(directory / "clone0", remote_url)]
        self.versions = []
        self.batch_count = 0
        self.add_batch(self.clones[0])
        self.clones[0].commit_to_git()

    def add_batch(self, clone, **options):
        self.batch_count += 1
        batch = write_images(self.directory / f"batch{self.batch_count}", self.batch_count)
        self.versions.append(clone.add_source(batch, **options))

    def relabel_image(self, clone, **options):
        sha256 = self.random.choice(self.versions[0].records).sha256
        self.versions.append(clone.relabel_image(sha256, self.random.choice(CLASSES), **options))

    def remove_image(self, clone, **options):
        def remove_record(manifest):
            return edits.remove_images(manifest, [self.random.choice(manifest.records)])

        self.versions.append(clone.edit_dataset(remove_record, **options))

    def change_concurrently(self, clone):
        changes = [self.add_batch, self.relabel_image, self.remove_image]
        others = [other for other in self.clones if other is not clone]
        self.random.choice(changes)(
            clone,
            concurrent_action=lambda: [self.random.choice(changes)(other) for other in others],
        )

    def commit_files(self, clone):
        clone.commit_to_git()

    def discard_changes(self, clone):
        clone.run_git("checkout", "--", ".")

    def switch_branch(self, clone):
        revision = self.random.choice(clone.run_git("rev-list", "--all").stdout.split())
        clone.run_git("checkout", "--force", "-B", f"from-{revision}", revision)

    def clean_directory(self, clone):
        clone.run_git("clean", "-xfd")

    def create_clone(self, clone):
        if self.has_shared_remote and len(self.clones) < 3:
            self.clones.append(clone.create_clone(self.directory / f"clone{len(self.clones)}"))

    def pull_data(self, clone):
        clone.run_dvc("pull", "--force", check=False)  # `dvc gc` may have deleted that revision

    def collect_garbage(self, clone):
        clone.run_dvc("gc", "--workspace", "--cloud", "--force", check=False)

    def run_operations(self, round_count):
        operations = [
            *(self.add_batch, self.relabel_image, self.remove_image, self.change_concurrently),
            *(self.commit_files, self.discard_changes, self.switch_branch, self.clean_directory),
            *(self.create_clone, self.pull_data, self.collect_garbage),
        ]
        for operation in self.random.sample(
            operations * round_count, len(operations) * round_count
        ):
            operation(self.random.choice(self.clones))


@pytest.mark.parametrize(("seed", "has_shared_remote"), [(0, False), (2, True)])
def test_no_reported_version_is_lost(tmp_path, seed, has_shared_remote):
    history = RandomHistory(tmp_path, seed, has_shared_remote)
    history.run_operations(round_count=3)

    for clone in history.clones:
        clone.assert_versions_are_intact(history.versions)
    history.add_batch(history.clones[0])
    for command in ("push", "pull"):
        history.clones[0].run_dvc(command)
    latest = history.clones[0].read_latest()
    assert all(clone.read_latest() == latest for clone in history.clones)
    final_splits = get_splits(latest)
    for version in history.versions:
        assert all(
            final_splits[record.sha256] in (record.split, EXCLUDED) for record in version.records
        )
