from leanseg.tables import text_table


def test_names_stay_text_and_wide_letters_line_up():
    rows = [["class", "IoU"], ["007", "1.50"], ["1e3", "-"], ["道路", "100.0"]]
    assert text_table(rows, right=[1]).splitlines() == [
        "class    IoU",
        "007     1.50",
        "1e3        -",
        "道路   100.0",
    ]


def test_a_long_name_wraps_in_its_own_column():
    rows = [["007", "1.0"], ["a long name", "2.0"]]
    assert text_table(rows, widest=6).splitlines() == ["007     1.0", "a long  2.0", "name"]
