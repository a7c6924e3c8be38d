"""The formats of an export come from one dict."""

import pytest

from leanseg.choices import FORMATS
from leanseg.errors import UserError
from tests.data.custom.exports import assert_masks, read, write_pairs


def test_an_unknown_layout_is_an_error_that_lists_the_formats(tmp_path):
    with pytest.raises(UserError, match="layout=cvat is unknown") as raised:
        read(write_pairs(tmp_path), layout="cvat")
    assert all(name in str(raised.value) for name in FORMATS)


def test_a_new_format_is_one_entry_in_the_dict(tmp_path, monkeypatch):
    def detect(survey):
        return FORMATS["masks"](survey)

    monkeypatch.setitem(FORMATS, "new", detect)
    with pytest.raises(UserError, match=r"data\.layout=masks or data\.layout=new"):
        read(write_pairs(tmp_path))
    assert_masks(read(tmp_path, layout="new"), tmp_path)
