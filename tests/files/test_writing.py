import os

from bigbird_ckpt.files.writing import write_atomically, write_folder


def test_a_file_keeps_its_mode_and_its_link(tmp_path):
    (real := tmp_path / "real.csv").touch(0o600)
    (link := tmp_path / "link.csv").symlink_to(real)
    with write_atomically(link) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == 0o600
        file.write(b"new")
    assert link.is_symlink() and real.read_bytes() == b"new"
    assert real.stat().st_mode & 0o777 == 0o600


def test_two_writers_mix_nothing_and_spare_a_users_file(tmp_path):
    (mine := tmp_path / "out.csv.partial").write_text("mine")
    with write_atomically(path := tmp_path / "out.csv") as slow:
        slow.write(b"slow")
        with write_atomically(path) as quick:
            quick.write(b"the quick one")
        assert path.read_bytes() == b"the quick one"
    assert path.read_bytes() == b"slow" and mine.read_text() == "mine"
    assert sorted(tmp_path.iterdir()) == [path, mine]


def test_a_folder_keeps_its_modes_and_all_that_the_user_put_in_or_beside_it(tmp_path):
    mine = ["out/base/notes", "out.partial/notes", "out.replaced/notes"]
    for name in (*mine, "out/weights", "out/stale"):
        (tmp_path / name).parent.mkdir(0o700, parents=True, exist_ok=True)
        (tmp_path / name).touch(0o600)
    (tmp_path / "out").chmod(0o700)
    with write_folder(tmp_path / "out", ["stale", "base"]) as partial:
        (partial / "weights").write_text("new")
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {*mine, "out/weights"} and (tmp_path / "out/weights").read_text() == "new"
    assert [(tmp_path / x).stat().st_mode & 0o777 for x in ("out", "out/weights")] == [0o700, 0o600]
