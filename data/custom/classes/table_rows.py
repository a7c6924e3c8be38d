"""Parses a class table in plain text, by its header or else by the form of its rows."""

import re
from collections import Counter
from itertools import chain, takewhile

from leanseg.data.custom.classes import cells as cell
from leanseg.data.custom.classes.cells import GAP, HEX, NAME_TITLES, Entry, as_title, parse_colour
from leanseg.errors import UserError

# At the head of a bare list, "title" and "description" are likelier classes.
_LIST_TITLES = {*NAME_TITLES, "pixelvalue"} - {"title", "description"}

_SAVED = re.compile(  # a whole number, as a spreadsheet may save its cell
    r"(?<![^,;|\t])\d(\.\d+)?E\+0\d(?![^,;|\t])|(?<![^;|\t])\d+,0+(?=[;|\t])|(?<=[;|\t])\d+,0+$"
)
_REMARK = re.compile(rf"//|(?!{HEX}\b|#N/A|#[A-Z/0]+[!?])#")  # but no colour, and no #DIV/0!
_NUMBER = r"[+-]?(?:\d{1,10}(?:\.\d+)?|\.\d+)"
_LEVEL = re.compile(rf"(?i)'?(?:rgba?)? ?[(\[]? ?{_NUMBER} ?[)\]]?'?")
_NUMBER_CELL = re.compile(rf"[,;|\t][ \"]*{_NUMBER}[ \"]*($|[,;|\t])")
_CELL = rf"(?:(?:rgba? ?)?[(\[] ?)?({_NUMBER})(?: ?[)\]]|\.)?"
_NAME = r"(?P<name>(?=.*[^\d\s.,;:|=\"()\[\]]|\d+\W+\()[^\s,;:|].*?)"
# How many numbers may stand before and after the name, in a row without a header.
_FORMS = [(5, 0), (1, 4), (0, 5), (4, 0), (1, 3), (0, 4), (3, 0), (0, 3), (1, 0), (0, 1)]
_ADD_HEADER = "Add a header, such as name,value or name,r,g,b,a or name,value,r,g,b."
_CVAT = re.compile(r"(?P<name>[^:]+):\s*(?P<colour>\d+\s*,\s*\d+\s*,\s*\d+)?\s*:[^:]*:[^:]*")


def parse_rows(text: str, origin: str) -> list[Entry]:
    """Parses a table's text. `origin` names its file or key, for errors."""
    lines = [" ".join(re.split(r"[^\S\t]+", line)).strip(" ") for line in text.split("\n")]
    if any(len(line) > 2000 for line in lines):
        raise UserError(f"{origin}: has a line too long for a class. Write one class a line.")
    rows = {
        number: _SAVED.sub(lambda found: f"{float(found[0].replace(',', '.')):.10g}", line)
        for number, line in enumerate(lines, 1)
        if line.strip('\t ,;|"') and not re.match(r'"?sep=', line, re.IGNORECASE)
    }
    for number, row in rows.items():
        if row.count('"') % 2 and re.search(r'(^|[,;\t]) ?"', row):
            raise UserError(f"{origin}: line {number} leaves a quote open. Close it on that line.")
    entries = _by_header(rows, origin, least=2)
    if entries is None:
        rows = {n: row for n, row in rows.items() if not _REMARK.match(row)}
        entries = _by_form(rows, origin) or _by_header(rows, origin, least=1)
    if entries is None and rows:
        raise UserError(f"{origin}: has unclear columns, or no column of names. {_ADD_HEADER}")
    return entries or []


def _by_header(rows: dict[int, str], origin: str, least: int) -> list[Entry] | None:
    """Reads the rows below a header with at least so many known titles. None if there is none."""
    for number in list(rows)[:10]:
        numbers_follow = any(re.search(r"[\d#]", rows[n]) for n in rows if n > number)
        for mark in cell.MARKS + " " * numbers_follow:  # "class b" may be a name
            header = _cells(rows[number], mark)
            known = [title for title in map(as_title, header) if title in cell.TITLES]
            if len(header) < 2 or len(known) < least or not set(known) & set(NAME_TITLES):
                continue
            if mark == " " or ":" in rows[number]:  # names may hold spaces; CVAT has its own form
                for above in [n for n in rows if n <= number and len(known) == len(header)]:
                    del rows[above]
                return None
            body = {n: _cells(row, mark, len(header)) for n, row in rows.items() if n > number}
            # A title that is not known stays as it is written, for messages.
            titles = [as_title(text) if as_title(text) in known else text for text in header]
            return _columns(titles, body, mark, origin)
    return None


def _cells(row: str, mark: str, most: int = 0) -> list[str]:
    cells = cell.split_cells(row, mark)
    lined_up = mark == "\t" and len(cells) > most  # by extra tabs
    return [cells[0], *filter(None, cells[1:])] if lined_up else cells


def _columns(titles: list[str], body: dict[int, list[str]], mark: str, origin: str) -> list[Entry]:
    """Reads the rows below a header. `mark` separates their cells."""
    entries: dict[int, Entry | None] = {}
    colour_at = next((at for at, title in enumerate(titles) if title in cell.COLOUR_TITLES), None)
    for number, cells in body.items():
        again = [*map(as_title, cells)] == [*map(as_title, titles)]
        if again or not re.search(r"\w", "".join(cells)):
            continue  # the header again, or a rule under it
        if colour_at is not None:  # r,g,b or r,g,b,a without quotes
            room = cells[colour_at : colour_at + 1 + len(cells) - len(titles)][:4]
            if len(levels := list(takewhile(_LEVEL.fullmatch, room))) >= 3:
                cells[colour_at : colour_at + len(levels)] = [",".join(levels)]
        if len(cells) > len(titles) and titles[-1] in NAME_TITLES:
            cells[len(titles) - 1 :] = [f"{mark} ".join(filter(None, cells[len(titles) - 1 :]))]
        entries[number] = cell.from_record(dict(zip(titles, cells, strict=False)))
    return _same_form(entries, {n: mark.join(cells) for n, cells in body.items()}, origin, True)


def _by_form(rows: dict[int, str], origin: str) -> list[Entry] | None:
    """Reads rows without a header, in the fullest form that most have. None if that is unclear."""
    names = [row.strip("\t ,;") for row in rows.values()]
    cells = list(filter(str.strip, re.split("[,;\t]", "".join(names[:1]))))
    if len(rows) == 1 and len(cells) > 1 and all(re.match(r"\s*[^\W\d]", name) for name in cells):
        return [Entry(name) for name in cells]
    spelt = {n: re.sub(rf"{HEX}\b", lambda m: str(parse_colour(m[0])), rows[n]) for n in rows}
    cvat = {n: found for n, row in rows.items() if (found := _CVAT.fullmatch(row))}
    first = {n: Entry(row["name"], None, parse_colour(row["colour"])) for n, row in cvat.items()}
    for entries in chain([first], (_in_form(spelt, *form, origin) for form in _FORMS)):
        if 2 * len(entries) > len(rows):
            return _same_form(dict.fromkeys(rows) | entries, rows, origin)
    if 2 * sum(bool(_NUMBER_CELL.search(name)) for name in names) >= len(names):
        return None
    if any(re.fullmatch(r"[\d.]+([\s,;]+[\d.]+)+", name) for name in names):
        return None
    return [Entry(name) for name in names[_title_rows(names, list(rows)) :]]


def _in_form(rows: dict[int, str], before: int, after: int, origin: str) -> dict[int, Entry]:
    """Parses the rows that have so many numbers before and after their name, if most have."""
    parts = f"(?: *= *|{GAP}+)".join([_CELL] * before + [_NAME] + [_CELL] * after)
    form = re.compile(f"{GAP}*{parts}{GAP}*", re.IGNORECASE)
    found = ((number, form.fullmatch(row)) for number, row in rows.items())
    fits = {number: row for number, row in found if row and not _NUMBER_CELL.search(row["name"])}
    if 2 * len(fits) <= len(rows):
        return {}
    numbers = {n: [*row.groups()[:before], *row.groups()[before + 1 :]] for n, row in fits.items()}
    firsts, count = [cell.parse_value(own[0]) for own in numbers.values()], before + after
    gaps = (rows[n][row.end("name" if after else before) :] for n, row in fits.items())
    marked = any(re.match(r"[ \"')\]]*[,;:|=\t]", gap) for gap in gaps)  # by more than a space
    bracketed = count == 4 and re.search(r"\d\W+(rgb ?)?[(\[]", rows[min(fits)])
    alpha = unclear = False
    if max(before, after) > 3 and not bracketed:
        fours = [list(map(float, own[-4:])) for own in numbers.values()]
        alpha, unclear = _ends_with_alpha(fours, marked and after > 0)
    values = count - 3 * (count > 1) - alpha  # the numbers that are no part of a colour
    if unclear or (values > 1 and marked and None not in firsts):
        fault = f"line {min(fits)} has {count} numbers, and which are its colour is not clear."
        raise UserError(f"{origin}: {fault} {_ADD_HEADER}")
    # After a mere space, a number may be part of the name, as in "zone 1" and "zone 2".
    distinct = len({row["name"] for row in fits.values()}) == len(fits) > 1
    counting = distinct and (0 in firsts or cell.counts_up(firsts))
    if values > 1 or (values and not (before or marked or counting)):
        return {}
    entries = {}
    for (number, own), first in zip(numbers.items(), firsts, strict=True):
        colour = parse_colour(own[values:])
        if (first is not None or not values) and (colour or count == 1):
            entries[number] = Entry(fits[number]["name"], first if values else None, colour)
    return entries


def _ends_with_alpha(fours: list[list[float]], set_apart: bool) -> tuple[bool, bool]:
    """Says if rows of four numbers are r, g, b, alpha (not value, r, g, b), and if in doubt."""
    firsts = [four[0] for four in fours]
    # The background may be transparent.
    alphas = [a for place, (*rgb, a) in enumerate(fours) if a or (place and any(rgb))]
    opaque = set(alphas) in ({1}, {255})
    constant = opaque or (len(set(alphas)) == 1 < len(alphas) and alphas[0] > 0)
    greys = all(r == g == b for r, g, b, _ in fours) and any(r != a for r, _, _, a in fours)
    if cell.counts_up(firsts) or (constant and greys):
        return constant and greys, False
    rising = firsts == sorted(set(firsts))
    # Values with gaps, before colours that all have the same blue, look like colours with alpha.
    doubtful = constant and rising and (not opaque or any(0 < first < 32 for first in firsts))
    return constant and not doubtful, doubtful or (set_apart and not (rising or constant))


def _title_rows(names: list[str], numbers: list[int]) -> int:
    """How many title rows a list of names has. One too few would shift every class's name."""
    wordy = " " in names[0] and len(names) > 2
    if wordy and as_title(names[1]) in _LIST_TITLES:
        return 2
    set_apart = wordy and numbers[1] - numbers[0] > 1 == numbers[2] - numbers[1]
    above_background = wordy and as_title(names[1]) == "background" and not names[0].islower()
    plain = as_title(names[0]) in _LIST_TITLES or names[0].endswith(":")
    return int(bool(plain or set_apart or above_background))


def _same_form(
    entries: dict[int, Entry | None], rows: dict[int, str], origin: str, columns: bool = False
) -> list[Entry]:
    """Keeps the rows of the commonest form. Any other is an error, except prose at either end."""

    def form(one: Entry | None) -> tuple[bool, bool] | None:
        return (one.value is not None, one.colour is not None) if one else None

    forms = Counter(form(one) for one in entries.values() if one)
    if not forms and entries:
        fix = "Give it a name, and a whole value or a colour such as r,g,b or #rrggbb."
        raise UserError(f"{origin}: line {min(entries)} cannot be read. {fix}")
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
