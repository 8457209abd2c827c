from tasks.services import log_files
from tasks.services.log_files import read_log_lines


def test_lines_have_no_escape_codes(tmp_path):
    path = tmp_path / "runner.log"
    path.write_bytes(b"\x1b[32mgreen\x1b[0m\n\x1b]0;title\xff")

    assert list(read_log_lines(path, follow=False)) == ["green", " ]0;title\ufffd"]


def test_following_waits_for_whole_lines_and_survives_a_restart(tmp_path, monkeypatch):
    path = tmp_path / "runner.log"
    path.write_text("first\nsec")
    contents = iter(["first\nsecond\n", "new\n"])
    monkeypatch.setattr(log_files.time, "sleep", lambda _: path.write_text(next(contents)))

    lines = read_log_lines(path, follow=True)

    assert [next(lines) for _ in range(3)] == ["first", "second", "new"]
