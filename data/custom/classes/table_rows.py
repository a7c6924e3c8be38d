"""The classes in a table of plain text: by its header, or else by the form of its rows."""

import csv
import re
from collections import Counter
from itertools import takewhile

from leanseg.data.custom.classes import entry
from leanseg.data.custom.classes.cells import GAP, HEX, TRIPLE, counts_up, parse_colour, parse_value
from leanseg.data.custom.classes.entry import NAME_TITLES, Entry, as_title, from_record
from leanseg.errors import UserError

# At the head of a bare list, "title" and "description" are likelier classes.
_LIST_TITLES = {*NAME_TITLES, "pixelvalue"} - {"title", "description"}

_NUMBER = r"[+-]?\d{1,10}(?:[.,]0+)?"
_MARK = r"[ \"']*[,;:|=\t][\s,;:|\"']*"  # more than a space, which may lie inside a name
_REAL = r"\d+(?:\.\d+)?"
_EXPONENT = re.compile(r"(?<![^,;|\t])\d(\.\d+)?E\+0\d(?![^,;|\t])")  # a spreadsheet's whole cell
_REMARK = re.compile(rf"//|(?!{HEX}\b|#N/A|#[A-Z/0]+[!?])#")  # but no colour, and no #DIV/0!
_LEVEL = re.compile(rf"(?i)'?(?:rgba?)? ?[(\[]? ?\.?{_REAL} ?[)\]]?'?")
_NUMBER_CELL = re.compile(rf"[,;|\t][ \"]*{_NUMBER}[ \"]*($|[,;|\t])")
_FOUR = re.compile(
    rf"(?<![\w.#])({_REAL}){GAP}+({_REAL}){GAP}+({_REAL})(?P<last>{GAP}+({_REAL}))"
    rf"(?![\w.]|{GAP}+{_REAL}(?![\w.]))"
)
_FORMS = [  # of a row without a header, the fuller first
    re.compile(f"{GAP}*" + f"(?: *= *|{GAP}+)".join(parts) + f"{GAP}*")
    for value in [rf"(?P<value>{_NUMBER})[.)]?"]
    for colour in [f"(?P<colour>{TRIPLE}|{HEX})"]
    for name in [r"(?P<name>(?=.*[^\d\s.,;:|=\"])[^\s,;:|].*?)"]
    for parts in (
        (value, colour, name),
        (value, name, colour),
        (colour, name),
        (name + _MARK + value, colour),
        (name, f"{colour}(?::.*)?"),  # CVAT adds ":parts:actions"
        (value, name),
        (name, value),
    )
]
_CVAT = re.compile(r"(?P<name>[^:]+):\s*(?P<colour>\d+\s*,\s*\d+\s*,\s*\d+)?\s*:[^:]*:[^:]*")


def parse_rows(text: str, origin: str) -> list[Entry]:
    lines = [" ".join(re.split(r"[^\S\t]+", line)).strip(" ") for line in text.split("\n")]
    if any(len(line) > 2000 for line in lines):
        raise UserError(f"{origin}: has a line too long for a class. Write one class a line.")
    rows = {
        number: _EXPONENT.sub(lambda found: f"{float(found[0]):.10g}", line)
        for number, line in enumerate(lines, 1)
        if line.strip('\t ,;|"') and not re.match(r'"?sep=', line, re.IGNORECASE)
    }
    for number, row in rows.items():
        if row.count('"') % 2 and re.search(r'(^|[,;\t]) ?"', row):
            raise UserError(
                f"{origin}: line {number} leaves a quote open. Keep a name on one line."
            )
    entries = _by_header(rows, origin)
    if entries is None:
        rows = {n: row for n, row in rows.items() if not _REMARK.match(row)}
        entries = _by_form(_without_alpha(rows, origin), origin)
        if 2 * sum(bool(_NUMBER_CELL.search(one.name)) for one in entries) > len(entries):
            entries = _by_header(rows, origin, least=1)
    if entries is None:
        raise UserError(
            f"{origin}: has columns whose meaning is not clear. Add a header that calls the "
            'names "name" and the masks\' values "value".'
        )
    return entries


def _by_header(rows: dict[int, str], origin: str, least: int = 2) -> list[Entry] | None:
    for number in list(rows)[:10]:
        numbers_follow = any(re.search(r"[\d#]", rows[n]) for n in rows if n > number)
        for mark in "\t;,|" + " " * numbers_follow:  # "class b" may be a name
            header = _cells(rows[number], mark)
            titles = [as_title(cell) for cell in header]
            known = [title for title in titles if title in entry.TITLES]
            if len(titles) < 2 or len(known) < least or not set(known) & set(NAME_TITLES):
                continue
            if mark == " " or ":" in rows[number]:  # names may hold spaces; CVAT has its own form
                if set(titles) <= entry.TITLES:
                    for above in [n for n in rows if n <= number]:
                        del rows[above]
                return None
            body = {n: _cells(row, mark, len(titles)) for n, row in rows.items() if n > number}
            # A title that is not known stays as it is written, for messages.
            titles = [t if t in known else cell for t, cell in zip(titles, header, strict=True)]
            return _columns(titles, body, mark, origin)
    return None


def _cells(row: str, mark: str, most: int = 0) -> list[str]:
    cells = next(csv.reader([row], delimiter=mark, skipinitialspace=True))
    if mark == "\t" and len(cells) > most:  # extra tabs that only line the columns up
        cells = cells[:1] + [cell for cell in cells[1:] if cell.strip()]
    return [cell.strip() for cell in cells]


def _columns(titles: list[str], body: dict[int, list[str]], mark: str, origin: str) -> list[Entry]:
    entries: dict[int, Entry | None] = {}
    colour_at = next((at for at, title in enumerate(titles) if title in entry.COLOUR_TITLES), None)
    for number, cells in body.items():
        if [*map(as_title, cells)] == [*map(as_title, titles)] or not re.search(
            r"\w", "".join(cells)
        ):
            continue  # the header again, or a rule under it
        if colour_at is not None:  # r,g,b or r,g,b,a without quotes
            room = cells[colour_at : colour_at + 1 + len(cells) - len(titles)][:4]
            if len(levels := list(takewhile(_LEVEL.fullmatch, room))) >= 3:
                cells[colour_at : colour_at + len(levels)] = [",".join(levels)]
        if len(cells) > len(titles) and titles[-1] in NAME_TITLES:
            cells[len(titles) - 1 :] = [f"{mark} ".join(filter(None, cells[len(titles) - 1 :]))]
        entries[number] = from_record(dict(zip(titles, cells, strict=False)))
    return _same_form(entries, {n: mark.join(cells) for n, cells in body.items()}, origin, True)


def _without_alpha(rows: dict[int, str], origin: str) -> dict[int, str]:
    """Four numbers are a value and a colour, or a colour and an alpha that hardly varies."""
    runs = {number: run for number, row in rows.items() if (run := _FOUR.search(row))}
    if 2 * len(runs) <= len(rows):
        return rows
    fours = [[float(run[group]) for group in (1, 2, 3, 5)] for run in runs.values()]
    before = [rows[number][: run.start()] for number, run in runs.items()]
    set_apart = all(re.search(f"{_MARK}$", text) for text in before)
    is_alpha, unclear = _ends_with_alpha(fours, set_apart)
    if is_alpha:
        for number in sorted(rows.keys() - runs.keys()):
            if re.search(TRIPLE, rows[number]):  # or its alpha would be read as its blue
                raise UserError(
                    f"{origin}: line {number} ({rows[number][:60]!r}) lacks one of the four "
                    "numbers that the others have. Give it r, g, b and alpha."
                )
        return rows | {
            n: rows[n][: run.start("last")] + rows[n][run.end() :] for n, run in runs.items()
        }
    has_value = all(re.match(rf"{GAP}*\d", text) for text in before)
    if unclear or (set_apart and has_value):
        raise UserError(
            f"{origin}: line {min(runs)} has four numbers in a row, and which are its colour is "
            "not clear. Add a header, such as name,r,g,b,a or name,value,r,g,b."
        )
    return rows


def _ends_with_alpha(fours: list[list[float]], set_apart: bool) -> tuple[bool, bool]:
    """Whether the rows are r, g, b, alpha, and if not, whether value, r, g, b is unsure too."""
    firsts = [four[0] for four in fours]
    # The background may be transparent.
    alphas = [a for place, (*rgb, a) in enumerate(fours) if a or (place and any(rgb))]
    opaque = set(alphas) in ({1}, {255})
    constant = opaque or (len(set(alphas)) == 1 < len(alphas) and alphas[0] > 0)
    if constant and all(red == green == blue for red, green, blue, _ in fours):
        return True, False
    if counts_up(firsts):
        return False, False
    rising = firsts == sorted(set(firsts))
    # Values with gaps, before colours that all have the same blue, look like colours with alpha.
    doubtful = constant and rising and (not opaque or any(0 < first < 32 for first in firsts))
    return constant and not doubtful, doubtful or (set_apart and not rising)


def _by_form(rows: dict[int, str], origin: str) -> list[Entry]:
    if not rows:
        return []
    cells = [cell for cell in re.split("[,;\t]", next(iter(rows.values()))) if cell.strip()]
    if len(rows) == 1 and len(cells) > 1 and all(re.match(r"\s*[^\W\d]", cell) for cell in cells):
        return [Entry(cell) for cell in cells]
    forms = [_CVAT, *_FORMS]
    fits = [[form.fullmatch(row) for row in rows.values()] for form in forms]
    best = next((found for found in fits if 2 * sum(map(bool, found)) > len(rows)), [])
    if best and (best is not fits[-1] or _last_number_is_value(best, rows)):
        return _same_form(dict(zip(rows, map(_from_match, best), strict=True)), rows, origin)
    names = [row.strip("\t ,;") for row in rows.values()]
    if any(re.fullmatch(r"[\d.]+([\s,;]+[\d.]+)+", name) for name in names):
        raise UserError(f"{origin}: has rows of numbers without a name. Add a column of names.")
    return [Entry(name) for name in names[_title_rows(names, list(rows)) :]]


def _title_rows(names: list[str], numbers: list[int]) -> int:
    """How many title rows a list of names has. One too few would shift every class's name."""
    wordy = " " in names[0] and len(names) > 2
    if wordy and as_title(names[1]) in _LIST_TITLES:
        return 2
    set_apart = wordy and numbers[1] - numbers[0] > 1 == numbers[2] - numbers[1]
    above_background = wordy and as_title(names[1]) == "background" and not names[0].islower()
    plain = as_title(names[0]) in _LIST_TITLES or names[0].endswith(":")
    return int(bool(plain or set_apart or above_background))


def _last_number_is_value(matches: list[re.Match[str] | None], rows: dict[int, str]) -> bool:
    """After a mere space, it may be part of the name, as in "zone 1" and "zone 2"."""
    found = [row for row in matches if row]
    distinct = len({row["name"] for row in found}) == len(found)
    from_zero = distinct and any(parse_value(row["value"]) == 0 for row in found)
    return from_zero or any(re.search(r"[\t,;:|=]", row) for row in rows.values())


def _from_match(found: re.Match[str] | None) -> Entry | None:
    if found is None:
        return None
    parts = found.groupdict()
    return Entry(parts["name"], parse_value(parts.get("value")), parse_colour(parts.get("colour")))


def _same_form(
    entries: dict[int, Entry | None], rows: dict[int, str], origin: str, columns: bool = False
) -> list[Entry]:
    """Rows without a number may stand above and below the table. Any other odd row is an error."""

    def form(one: Entry | None) -> tuple[bool, bool] | None:
        return (one.value is not None, one.colour is not None) if one else None

    forms = Counter(form(one) for one in entries.values() if one)
    if not forms and entries:
        raise UserError(
            f"{origin}: line {min(entries)} lacks a name, or has a value or colour that cannot be "
            "read. Write values as whole numbers, and colours as r,g,b or #rrggbb."
        )
    usual = max(forms, key=lambda kind: (forms[kind], kind), default=None)
    good = [number for number, one in entries.items() if form(one) == usual]
    for number in sorted(entries.keys() - set(good)):
        row = rows[number].strip("\t ,;|")
        numbers = re.search(r"(^|[,;:|=\t])\s*[#(\[]?\d+\s*($|[,;:|=\t])|\d+ \d+ \d+", row)
        cells = columns and re.search(r"[,;|\t]", rows[number].rstrip("\t ,;|"))
        prose = not (numbers or cells) or re.match(r"(?i)total\b", row)
        if not row.startswith("# ") and (good[0] < number < good[-1] or not prose):
            raise UserError(
                f"{origin}: line {number} ({row[:60]!r}) is not like line {good[0]} "
                f"({rows[good[0]][:60]!r}). Give it a name and a whole value or a colour."
            )
    return [one for number in good if (one := entries[number])]
