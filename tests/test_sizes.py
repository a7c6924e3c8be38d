import pytest

from leanseg.errors import UserError
from leanseg.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("11GiB", 11 * 2**30),
        ("11 gib", 11 * 2**30),
        ("11G", 11 * 2**30),
        ("12GB", 12 * 10**9),
        ("1.5GiB", 3 * 2**29),
        ("800MiB", 800 * 2**20),
        ("512B", 512),
        ("2147483648", 2**31),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["11", "lots", "-1GiB", "0GiB", "GiB", "1e3GiB", "11GiBs", ""])
def test_what_is_no_size_is_refused_with_an_example(text):
    with pytest.raises(UserError, match=r"memory\.budget=11GiB or"):
        parse_size(text)


def test_formatting():
    assert [format_size(n) for n in (3 * 2**29, 700 * 2**20)] == ["1.50 GiB", "700 MiB"]
