from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from draftsmith import files


def test_ranks_that_ask_together_read_a_large_file_once(tmp_path, monkeypatch):
    (path := tmp_path / "weights").write_bytes(bytes(1 << 24))
    wanted, reads, read, together = files.file_digest(path), [], files.content_digest, Barrier(4)
    monkeypatch.setattr(files, "LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(files, "content_digest", lambda path: reads.append(path) or read(path))

    def rank(number):
        together.wait()
        return files.file_digest(path)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(rank, range(4))) == {wanted}
    assert reads == [path]


def test_a_file_is_on_the_disk_before_it_has_its_name(tmp_path, monkeypatch):
    path, flushed = tmp_path / "run.json", []
    monkeypatch.setattr(files, "flush_to_disk", lambda partial: flushed.append((partial.read_text(), path.exists())))
    files.write_json(path, 1)
    assert flushed == [("1\n", False)]
