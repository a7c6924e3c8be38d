"""The errors, doubts and warnings of the check, and the phrases that its messages share."""

from collections.abc import Sequence
from dataclasses import dataclass

from leanseg.errors import UserError
from leanseg.wording import counted


@dataclass(frozen=True)
class Problem:
    """An error, a doubt or a warning about one file."""

    file: str
    message: str  # the cause, then the fix
    error: bool = True  # errors stop training unless their pairs are skipped; warnings never do
    confirm: str = ""  # for a doubt, which no skipping passes: the table that settles it

    @classmethod
    def from_error(cls, error: UserError, file: str) -> "Problem":
        """Makes a problem of a reader's error. It is about `file`, unless it names another."""
        head, found, rest = str(error).partition(": ")
        if str(error).startswith(f"{file}: "):
            return cls(file, str(error)[len(file) + 2 :])
        if found and ("/" in head or "\\" in head):
            return cls(head, rest)
        return cls(file, str(error))

    @classmethod
    def of_idle_key(cls, key: str, why: str) -> "Problem":
        """Makes the doubt about a `data.*` key that has nothing to act on."""
        message = f"has no effect: {why}. Correct it, or leave it out."
        return cls(f"data.{key}", message, confirm="classes")


class Ambiguous(UserError):
    """The export can be read in several ways, and a key must choose one."""

    def __init__(self, file: object, message: str, pairs: int = 0) -> None:
        super().__init__(f"{file}: {message}")
        self.problem = Problem(str(file), message)
        self.pairs = pairs


class Unpaired(Ambiguous):
    """The file names do not show which labels go with which image."""

    def __init__(
        self, file: object, message: str, pairs: int = 0, proposal: Sequence[Sequence[str]] = ()
    ) -> None:
        super().__init__(file, message, pairs)
        self.proposal = proposal  # a table of pairs with its header, for the user to correct

    def with_way_out(self) -> "Unpaired":
        """The same error, ending with the advice to write a table of pairs."""
        way_out = (
            "Any layout can be listed in a CSV file with the columns image and mask, and passed as "
            "data.pairs=FILE."
        )
        message = f"{self.problem.message} {way_out}"
        return Unpaired(self.problem.file, message, self.pairs, self.proposal)


def shown_share(share: float) -> str:
    return "-" if share == 0 else "<0.01%" if share < 5e-5 else f"{share:.2%}"


def leak_note(leaked: int, split: str) -> str:
    """Words the warning that goes with a score whose split has images that were trained on."""
    where = "the data" if split == "all" else split
    return (
        f"The score is too high: {where} has {counted(leaked, 'image')} that training saw too, as "
        "the same file, a copy, an overlapping tile or a neighbouring frame."
    )
