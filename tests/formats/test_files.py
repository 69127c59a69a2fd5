import errno
import os

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from shunter import Runtime
from shunter._errors import ArgumentError, FormatError, LimitError, ShunterError
from shunter._formats import load_path, save_path

LIMIT = 1 << 26
MATRIX = np.arange(12.0).reshape(3, 4) / 4
LARGE = np.arange(300_000.0).reshape(2, -1)
LAYOUTS = {
    "plain": MATRIX,
    "fortran": np.asfortranarray(MATRIX),
    "reversed": MATRIX[::-1, ::-1],
    "broadcast": np.broadcast_to(MATRIX[0], (5, 4)),
    "big-endian": MATRIX.astype(">f8"),
    "unaligned": np.frombuffer(b"x" + MATRIX.tobytes(), offset=1).reshape(3, 4),
    "long rows": LARGE[:, ::-1],
    "many rows": LARGE.T,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("extension", ["npy", "npz", "safetensors", "json", "csv", "tsv", "NPY.gz"])
def test_any_layout_saves_and_loads(tmp_path, extension, layout):
    array, path = LAYOUTS[layout], tmp_path / f"a.{extension}"
    by_name = extension in ("npz", "safetensors")
    save_path(path, {"x": array} if by_name else array)
    value = load_path(path, max_bytes=LIMIT).value
    loaded = value["x"] if by_name else value
    np.testing.assert_array_equal(loaded, array)
    assert loaded.dtype == (np.float32 if extension == "json" else np.float64)
    assert loaded.flags.writeable


def test_a_safetensors_file_of_many_pieces_is_read_into_its_tensors(tmp_path):
    values = np.random.default_rng(0).standard_normal((1100, 1001))
    stored = {"bf16": values.astype(bfloat16), "mask": values > 0, "u8": (values > 0).astype(np.uint8)}
    save_file(stored := stored | {"one": np.array(1.5), "none": values[:0]}, path := tmp_path / "a.safetensors")
    with Runtime() as rt:
        loaded = rt.load(path)
        wanted = stored | {"bf16": stored["bf16"].astype(np.float32), "u8": stored["u8"].astype(np.int32)}
        for name, array in wanted.items():
            np.testing.assert_array_equal(loaded[name].numpy(), array, strict=True)


def test_a_safetensors_file_that_shrinks_while_it_is_read_is_refused(tmp_path):
    save_path(path := tmp_path / "a.safetensors", {"x": np.ones(100_000)})

    def new_array(shape, dtype):
        os.truncate(path, 5000)
        return np.empty(shape, dtype)

    with pytest.raises(FormatError, match="cut short"):
        load_path(path, max_bytes=LIMIT, new_array=new_array)


def test_reading_options_and_notes(tmp_path):
    (tmp_path / "a.txt").write_text("1:2\n3:4,0\n")
    options = {"header": True, "delimiter": ":", "decimal": ",", "input_dtype": "int8"}
    loaded = load_path(tmp_path / "a.txt", max_bytes=LIMIT, **options)
    np.testing.assert_array_equal(loaded.value, np.int8([[3, 4]]), strict=True)
    assert loaded.notes == ("skipped the header in row 1: '1:2'",)
    with pytest.raises(ArgumentError, match="input_dtype"):
        load_path(tmp_path / "a.txt", max_bytes=LIMIT, input_dtype="real")


def test_errors_name_the_file(tmp_path):
    (tmp_path / "a.npy").write_text("1,2\n")
    with pytest.raises(FormatError, match=r"a\.npy: the bytes are not npy"):
        load_path(tmp_path / "a.npy", max_bytes=LIMIT)
    with pytest.raises(LimitError, match=r"a\.npy"):
        load_path(tmp_path / "a.npy", max_bytes=3)
    with pytest.raises(FileNotFoundError, match=r"cannot read .*b\.npy: No such file"):
        load_path(tmp_path / "b.npy", max_bytes=LIMIT)
    for folder in ("missing", "a.npy"):
        with pytest.raises(ShunterError, match=r"cannot write .*c\.npy"):
            save_path(tmp_path / folder / "c.npy", MATRIX)


@pytest.mark.parametrize(
    ("name", "value"),
    [("a.xlsx", MATRIX), ("a.npz", MATRIX), ("a.npy", {"x": MATRIX}), ("a.npz", {1: MATRIX})],
)
def test_a_value_must_suit_the_extension(tmp_path, name, value):
    with pytest.raises(FormatError):
        save_path(tmp_path / name, value)
    assert list(tmp_path.iterdir()) == []


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "a.npy"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ShunterError, match="No space") as caught:
        save_path(path, MATRIX)
    assert caught.value.errno == errno.ENOSPC
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_saving_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "real.npy", tmp_path / "link.npy"
    real.touch(0o600)
    link.symlink_to(real)
    save_path(link, MATRIX)
    np.testing.assert_array_equal(np.load(real), MATRIX)
    assert real.stat().st_mode & 0o777 == 0o600


def test_load_takes_an_index(tmp_path):
    (tmp_path / "a.csv").write_text("id,a\n7,1.5\n8,2.5\n")
    with Runtime(backend="cpu", tuning="off") as rt:
        assert rt.load(tmp_path / "a.csv", index=True).tolist() == [[1.5], [2.5]]
