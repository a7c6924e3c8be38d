"""What the check can find."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from leanseg.errors import UserError


@dataclass(frozen=True)
class Problem:
    file: str
    message: str  # the cause, then the fix
    error: bool = True  # errors stop training unless their pairs are skipped; warnings never do
    confirm: str = ""  # for a doubt, which no skipping passes: the table that settles it

    @classmethod
    def from_error(cls, error: UserError, file: str) -> "Problem":
        """Splits a reader's message at its leading "<path>: ", which may not be `file`."""
        head, found, rest = str(error).partition(": ")
        if str(error).startswith(f"{file}: "):
            return cls(file, str(error)[len(file) + 2 :])
        if found and ("/" in head or "\\" in head):
            return cls(head, rest)
        return cls(file, str(error))

    @classmethod
    def of_idle_key(cls, key: str, why: str) -> "Problem":
        """The doubt that a key has raised by having nothing to act on."""
        message = f"has no effect: {why}. Correct it, or leave it out."
        return cls(f"data.{key}", message, confirm="classes")


class Ambiguous(UserError):
    """Pairs were found, but an option must settle how they are read."""

    def __init__(self, file: object, message: str, pairs: int = 0) -> None:
        super().__init__(f"{file}: {message}")
        self.problem = Problem(str(file), message)
        self.pairs = pairs


class Unpaired(Ambiguous):
    """Names do not settle which labels go with which image. A table of pairs would."""

    def __init__(
        self, file: object, message: str, pairs: int = 0, proposal: Sequence[Sequence[str]] = ()
    ) -> None:
        super().__init__(file, message, pairs)
        self.proposal = proposal  # such a table with its header, for the user to correct

    def with_way_out(self) -> "Unpaired":
        way_out = (
            "Any layout can be listed in a CSV file with the columns image and mask, and passed as "
            "data.pairs=FILE."
        )
        message = f"{self.problem.message} {way_out}"
        return Unpaired(self.problem.file, message, self.pairs, self.proposal)


def some(items: Iterable[object], most: int = 6) -> str:
    """A list for a message: "1, 2, 3 and 40 more"."""
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if words[most:] else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def shown_share(share: float) -> str:
    return "-" if share == 0 else "<0.01%" if share < 5e-5 else f"{share:.2%}"


def leak_note(leaked: int, split: str) -> str:
    """The sentence that goes with a score, if its split shows what was trained on."""
    where = "the data" if split == "all" else split
    return (
        f"The score is too high: {where} has {counted(leaked, 'image')} that training saw too, as "
        "the same file, a copy, an overlapping tile or a neighbouring frame."
    )
