from plantmodels.data.export import export_images
from tests.support.dataset_builder import read_directory


def test_export_is_complete_and_stays_in_output_directory(small_image_directory, dataset, tmp_path):
    # The first class's label is a path, and the others share a label and their file names.
    paths = [
        f"{path.parent.name}/{path.name}" for path in sorted(small_image_directory.glob("*/*"))
    ]
    rows = [f"{path},../../outside" for path in paths[:4]] + [f"{path},same" for path in paths[4:]]
    labels = "\n".join(["file,label", *rows])
    manifest = dataset.add_source(small_image_directory, labels=labels).manifest
    output_directory = tmp_path / "root" / "parent" / "output"
    output_directory.mkdir(parents=True)

    records_by_path = dict(export_images(dataset.store, manifest, output_directory))

    assert len(records_by_path) == 12
    actual = read_directory(tmp_path / "root")
    assert actual == {
        output_directory / path: (small_image_directory / record.path).read_bytes()
        for path, record in records_by_path.items()
    }
    assert all(output_directory.resolve() in path.resolve().parents for path in actual)
