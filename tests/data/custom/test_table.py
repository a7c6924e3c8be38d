import pytest

from leanseg.data.custom.classes.cells import Entry
from leanseg.data.custom.classes.table import read_table
from leanseg.errors import UserError

NAMES = ("background", "café table", "zone 2")
VALUES = (0, 1, 7)
COLOURS = ((0, 0, 0), (200, 30, 31), (4, 5, 255))
PLAIN = tuple(Entry(name) for name in NAMES)
VALUED = tuple(Entry(name, value) for name, value in zip(NAMES, VALUES, strict=True))
COLOURED = tuple(Entry(name, None, colour) for name, colour in zip(NAMES, COLOURS, strict=True))
FULL = tuple(Entry(*row) for row in zip(NAMES, VALUES, COLOURS, strict=True))


def text(head, row, foot=""):
    rows = (
        row.format(n=name, v=value, r=r, g=g, b=b)
        for name, value, (r, g, b) in zip(NAMES, VALUES, COLOURS, strict=True)
    )
    return head + "\n".join(rows) + "\n" + foot


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (text("", "{n}"), PLAIN),
        (text("Classes\n", "  {n} \n"), PLAIN),
        (text("Classes of my project\n\n", "{n}"), PLAIN),
        (text("Road survey classes\n", "{n}"), PLAIN),
        (text("Road survey\n", "{n}"), PLAIN),
        (text("road survey\nName\n", "{n}"), PLAIN),
        (text("# a remark\n", '"{n}";;'), PLAIN),
        (", ".join(NAMES), PLAIN),
        (text("Pixel Value, Class\n", "{v}, {n}"), VALUED),
        (text("sep=;\nExport of 2024;\n;\nNAME;ID\n", "{n};{v},0", "Checked twice;\n"), VALUED),
        (text("No,Name,Label value\n", "9{v},{n},{v}"), VALUED),
        (text("label,name\n", '"{v}","{n}"'), VALUED),
        (text("id,label\n", "{v:.1E},{n}"), VALUED),
        (text("Idx\tRatio\tName\n", "{v}\t\t{n}"), VALUED),
        (text("id name\n", "{v} {n}"), VALUED),
        (text("Wert;Klasse\n", "{v};{n}"), VALUED),
        (text("", "{v}: {n}"), VALUED),
        (text("", "{n} = {v}"), VALUED),
        (text("", "{n} {v}"), VALUED),
        (text("name,r,g,b\n", "{n},{r}, {g},{b}"), COLOURED),
        (text("Colours\n", "{r} {g} {b}\t\t{n}"), COLOURED),
        (text("# label:color_rgb:parts:actions\n", "{n}:{r},{g},{b}::"), COLOURED),
        (text("", "#{r:02X}{g:02X}{b:02X} {n}"), COLOURED),
        (text("class,color\n", "{n},{r},{g},{b}"), COLOURED),
        (text("Class;Colour\n", "{n};({r}, {g}, {b})"), COLOURED),
        (text("", "{n},{r},{g},{b},255"), COLOURED),
        (text("", "{n},{r},{g},{b},255").replace("0,0,0,255", "0,0,0,0"), COLOURED),
        (text("Colours\n", "{r} {g} {b} 128\t{n}"), COLOURED),
        (text("", "{n}: rgba({r}, {g}, {b}, 0.5)"), COLOURED),
        (text("", "#{r:02x}{g:02x}{b:02x}ff {n}"), COLOURED),
        (text("class,color\n", "{n},{r},{g},{b},255"), COLOURED),
        (text("class;rgba\n", "{n};({r}, {g}, {b}, 1)"), COLOURED),
        (text("", "{v} {n} {r} {g} {b} 255"), FULL),
        (text("", "{v},{r},{g},{b},255,{n}"), FULL),
        (text("", "{v},{r},{g},{b},{n}"), FULL),
        (text("", "{v:.0E},{r:.2E},{g:.2E},{b:.2E},{n}"), FULL),
        (text("", "{n},{v},{r},{g},{b}"), FULL),
        (text("", "{v},{n},{r},{g},{b}"), FULL),
        (text("| id | name | hex |\n|--|--|--|\n", "| {v} | {n} | #{r:02x}{g:02x}{b:02x} |"), FULL),
    ],
)
def test_forms(tmp_path, content, expected):
    path = tmp_path / "classes.txt"
    path.write_text(content, "utf-8")
    assert read_table(path).entries == expected


@pytest.mark.parametrize("values", [(0, 1, 2), (0, 1, 3), (0, 100, 200), (0, 1, 255)])
@pytest.mark.parametrize("row", ["{0},{2},{1}", "{1},{0},{2}"])
def test_colours_without_blue_have_no_alpha(tmp_path, values, row):
    entries = tuple(map(Entry, "abc", values, [(0, 0, 0), (255, 0, 0), (0, 255, 0)]))
    rows = (row.format(e.value, e.name, ",".join(map(str, e.colour))) for e in entries)
    (tmp_path / "classes.csv").write_text("\n".join(rows))
    assert read_table(tmp_path / "classes.csv").entries == entries


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, end):
    path = tmp_path / "classes.csv"
    path.write_bytes(text("value,name\n", "{v},{n}").replace("\n", end).encode(encoding))
    assert read_table(path).entries == VALUED


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("data.yaml", "nc: 2\nnames: [no, 007]", (Entry("no"), Entry("007"))),
        ("data.yaml", "names:\n\t3:\xa0cat", (Entry("cat", 3),)),
        ("a.json", '{"cat": 3}', (Entry("cat", 3),)),
        ("a.json", '{"3": "cat"}', (Entry("cat", 3),)),
        ("a.json", '{"#010203": "cat"}', (Entry("cat", None, (1, 2, 3)),)),
        ("a.json", '{"cat": [1, 2, 3]}', (Entry("cat", None, (1, 2, 3)),)),
        (
            "a.json",
            '{"classes": [{"title": "a", "color": "#010203"}]}',
            (Entry("a", None, (1, 2, 3)),),
        ),
        ("a.txt", "class a\nclass b\nc", (Entry("class a"), Entry("class b"), Entry("c"))),
        ("a.txt", "road 1\ncar 2", (Entry("road", 1), Entry("car", 2))),
        ("a.txt", "0 0 0 0 a\n1 1 1 1 b", (Entry("a", 0, (0, 0, 0)), Entry("b", 1, (1, 1, 1)))),
        ("a.txt", "0,#000000,a\n9,#010101,b", (Entry("a", 0, (0, 0, 0)), Entry("b", 9, (1, 1, 1)))),
        ("a.txt", "0,=SUM(A1)\n1,-2+3", (Entry("=SUM(A1)", 0), Entry("-2+3", 1))),
        ("a.csv", "id,color,name\n1,#010203,a, b, c", (Entry("a, b, c", 1, (1, 2, 3)),)),
        ("a.csv", "id,color,name\n1,1,2,3,a, b", (Entry("a, b", 1, (1, 2, 3)),)),
        ("a.csv", "id,color,name\n1,rgba (1, 2, 3, .5),a", (Entry("a", 1, (1, 2, 3)),)),
        ("a.txt", "title\nzone 1\nzone 2", (Entry("title"), Entry("zone 1"), Entry("zone 2"))),
    ],
)
def test_documents_and_names_that_look_like_something_else(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content, "utf-8")
    assert read_table(tmp_path / name).entries == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "there is none"),
        ("id,name\nn/a,sky\n1,cat\n2,dog", "line 2"),
        ("id,name\nx,sky\ny,cat", "line 2"),
        ("0 sky\ncat\n2 dog\n3 cow", "line 2"),
        ("name,r,g,b\nsky,0,0,0\ncat,1,2,300\ndog,5,5,5", "line 3"),
        ('id,name\n0,"sky\nblue"', "quote open"),
        ("r,g,b\n0,0,0\n1,2,3", "no column of names"),
        ("sky,90,0,0,255\ncat,0,9,0,128\ndog,50,0,9,64", "Add a header"),
        ("0,0,0,0,sky\n1,255,0,128,cat\n3,0,255,128,dog", "Add a header"),
        ("0,0,0,0,sky\n1,0,0,255,cat\n3,0,255,255,dog", "Add a header"),
        ("0,0,0,0,sky\n1,0,0,255,cat\n255,255,255,255,void", "Add a header"),
        ("#DIV/0!,0,0,0,sky\n1,9,0,0,cat\n2,0,9,0,dog", "line 1"),
        ("sky,n/a,0,0,255\ncat,0,9,0,255\ndog,90,0,9,255", "line 1"),
        (",0,0,0\n,1,2,3", "no column of names"),
        ("1,cat\n1,dog", "both have the value 1"),
        ("cat\n" * 400_000, "over the limit of 1 MiB"),
    ],
    ids=lambda value: value[:12],
)
def test_what_cannot_be_read_is_refused(tmp_path, content, words):
    (tmp_path / "classes.csv").write_text(content)
    with pytest.raises(UserError, match=words):
        read_table(tmp_path / "classes.csv")
