import codecs
from itertools import islice

import numpy as np
import pytest

from examples.text import Batches, TextError, builtin_text, byte_tokens, read_text

TEXT = "Café au lait\n\nfor 2 € 🙂\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (b"", "utf-16-le"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
        (codecs.BOM_UTF32_BE, "utf-32-be"),
    ],
)
def test_every_way_of_saving_reads_the_same(tmp_path, mark, encoding, line_end):
    path = tmp_path / "book.txt"
    path.write_bytes(mark + TEXT.replace("\n", line_end).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("Café noir".encode("cp1252"), "not valid UTF-8: see byte 0xe9 in line 1"),
        (TEXT.encode("utf-16")[:-1], "not valid UTF-16"),
        (b"PK\3\4\24\0\0\0", "holds NUL bytes"),
    ],
)
def test_undecodable_files_are_refused_in_one_line(tmp_path, data, message):
    path = tmp_path / "book.txt"
    path.write_bytes(data)
    with pytest.raises(TextError, match=rf"\A.*book\.txt .*{message}.* Save it as UTF-8\.\Z"):
        read_text(path)


def test_accents_are_composed_and_spaces_are_kept(tmp_path):
    path = tmp_path / "book.txt"
    path.write_bytes("  cafe\u0301\u00a0noir \n\n".encode())
    assert read_text(path) == "  café\u00a0noir \n\n"


def test_missing_files_and_folders_are_named(tmp_path):
    with pytest.raises(TextError, match=r"Cannot read .*absent\.txt: No such file"):
        read_text(tmp_path / "absent.txt")
    with pytest.raises(TextError, match="Cannot read"):
        read_text(tmp_path)


@pytest.mark.parametrize("count", [0, 8])
def test_text_shorter_than_one_sequence_is_refused(count):
    with pytest.raises(TextError, match=f"book is too short: it has {count} tokens.* needs 9"):
        Batches(range(count), "book", size=2, length=8)


@pytest.mark.parametrize("count", [9, 100])
def test_targets_are_the_next_tokens(count):
    batch = next(iter(Batches(range(count), "book", size=4, length=8)))
    assert batch["tokens"].shape == (4, 8)
    np.testing.assert_array_equal(batch["targets"], batch["tokens"] + 1)


def test_batches_differ_between_steps_and_repeat_between_runs():
    batches = Batches(byte_tokens(builtin_text()), "reference", size=4, length=8)
    first, second = ([batch["tokens"] for batch in islice(batches, 2)] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert not np.array_equal(*first)
