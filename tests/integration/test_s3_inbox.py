"""An inbox on S3."""

import shutil
import uuid
from contextlib import ExitStack

from tests.support.inbox_harness import InboxHarness
from tests.support.s3_server import BUCKET


def test_archive_is_downloaded_only_until_it_is_ingested(s3_client, tmp_path, monkeypatch):
    prefix = uuid.uuid4().hex
    with ExitStack() as exit_stack:
        inbox = InboxHarness(tmp_path / "workspace", monkeypatch, exit_stack)
        inbox.write_images("rust/a.jpg", "mildew/b.jpg")
        archive_path = shutil.make_archive(tmp_path / "batch", "zip", inbox.directory)
        s3_client.upload_file(archive_path, BUCKET, f"{prefix}/batch.zip")
        s3_client.put_object(Bucket=BUCKET, Key=f"{prefix}/broken.zip", Body=b"PK")
        inbox.overrides = [f"retrain.inbox=s3://{BUCKET}/{prefix}"]

        assert len(inbox.ingest_images()) == 2

        scan = inbox.scan_inbox()
        assert [batch.address_prefix for batch in scan.batches] == [f"s3://{BUCKET}/{prefix}"]
        assert list(scan.get_unusable_files()) == [f"s3://{BUCKET}/{prefix}/broken.zip"]
