import http.server
import os
import pickle
import shutil
import threading

import numpy as np
import pooch
import pytest
from support.files import generate_pixels, write_cifar, write_idx

from flatstep import InputError
from flatstep.experiments.data import downloads, load_dataset


@pytest.mark.parametrize(
    ("location", "source", "suffix"),
    [
        ("debian", "debian", ".gz"),
        ("root/MNIST/raw", "root", ""),
        ("root/FashionMNIST/raw", "root/FashionMNIST", ".gz"),
    ],
)
def test_idx_files_load(tmp_path, location, source, suffix):
    write_idx(tmp_path / location, suffix)
    data = load_dataset(tmp_path / source)
    assert np.array_equal(data.train.inputs[..., 0], generate_pixels(12, 5, 7))
    assert data.test.labels.tolist() == [0, 1, 2, 0, 1, 2]
    assert (data.input_shape, data.classes) == ((1, 5, 7), ["0", "1", "2"])


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_corrupt_or_missing_idx_file_is_named_in_error(tmp_path, suffix):
    directory = write_idx(tmp_path / "data", suffix)
    load_dataset(directory)  # fills the cache, which must not mask the corruption
    file = directory / f"t10k-images-idx3-ubyte{suffix}"
    for content in (file.read_bytes()[:-9], b"<html>not found</html>", b""):
        file.write_bytes(content)
        with pytest.raises(InputError, match=r"t10k-images-idx3-ubyte.* is corrupt"):
            load_dataset(directory)
    file.unlink()
    with pytest.raises(InputError, match="is missing t10k-images"):
        load_dataset(directory)


@pytest.mark.parametrize("fine", [False, True])
@pytest.mark.parametrize("source", ["directory", "parent", "archive"])
def test_cifar_files_load(tmp_path, fine, source):
    directory = write_cifar(
        tmp_path / "root" / ("cifar-100-python" if fine else "cifar-10-batches-py"), fine
    )
    archive = shutil.make_archive("cifar", "gztar", directory.parent)
    data = load_dataset(
        {"directory": directory, "parent": directory.parent, "archive": archive}[source]
    )
    assert (len(data.train), len(data.test), data.classes) == (4 if fine else 20, 4, ["cat", "dog"])
    assert data.test.inputs[1, 2, 3].tolist() == generate_pixels(4, 3, 32, 32)[1, :, 2, 3].tolist()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_cifar_files_pickled_by_python_3_load(tmp_path, protocol):
    repickled = write_cifar(tmp_path / "new", dumps=lambda batch: pickle.dumps(batch, protocol))
    assert load_dataset(repickled).checksum == load_dataset(write_cifar(tmp_path / "old")).checksum


def test_unpickling_does_not_execute_code(tmp_path):
    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    directory = write_cifar(tmp_path / "data")
    (directory / "data_batch_3").write_bytes(pickle.dumps({"data": MkdirPayload()}))
    with pytest.raises(InputError, match=r"data_batch_3.*mkdir"):
        load_dataset(directory)
    assert not (tmp_path / "ran").exists()


def test_directory_with_several_datasets_raises(tmp_path):
    write_idx(tmp_path / "root/MNIST/raw")
    write_cifar(tmp_path / "root/cifar-10-batches-py")
    with pytest.raises(InputError, match="several datasets"):
        load_dataset(tmp_path / "root")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve MNIST and CIFAR-10 on loopback, and yield the document root and the request log."""
    document_root, requests = write_idx(tmp_path / "served"), []
    write_cifar(tmp_path / "unpacked/cifar-10-batches-py")
    shutil.make_archive(document_root / "cifar-10-python", "gztar", tmp_path / "unpacked")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=document_root)

        def log_request(self, *_):
            requests.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        for name in ("mnist", "cifar10"):
            files = downloads.SOURCES[name].checksums
            checksums = {
                file: "md5:" + pooch.file_hash(document_root / file, "md5") for file in files
            }
            url = f"http://127.0.0.1:{httpd.server_port}/"
            monkeypatch.setitem(downloads.SOURCES, name, downloads.DownloadSource(url, checksums))
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield document_root, requests
        httpd.shutdown()


@pytest.mark.parametrize(
    ("name", "file_count", "example_count"), [("mnist", 4, 12), ("CIFAR-10", 1, 20)]
)
def test_named_dataset_is_downloaded_once(server, name, file_count, example_count):
    assert [len(load_dataset(name).train) for _ in range(2)] == [example_count] * 2
    assert len(server[1]) == file_count


def test_download_with_wrong_checksum_is_discarded(server, tmp_path):
    (server[0] / "cifar-10-python.tar.gz").write_bytes(b"something else")
    with pytest.raises(InputError, match=r"Cannot download.*MD5"):
        load_dataset("cifar10")
    assert not list((tmp_path / "cache").rglob("*.gz"))


def test_corrupt_download_is_repeated(server, tmp_path):
    expected = load_dataset("mnist").checksum
    (tmp_path / "cache/mnist/t10k-labels-idx1-ubyte.gz").write_bytes(b"")
    assert load_dataset("mnist").checksum == expected
    assert len(server[1]) == 5
