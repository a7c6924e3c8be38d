"""Downloads a public data set that is missing, or says where to get it."""

import shutil
import sys
import tarfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from leanseg.data.source import DataSet
from leanseg.errors import UserError


@dataclass(frozen=True)
class Archive:
    """A file to download and unpack."""

    url: str
    checksum: str | None  # "sha256:…" or "md5:…"
    folders: Mapping[str, str]  # a folder in the archive -> its place under the root


class MissingData(UserError):
    """A data set's files are not there. `archives` are the downloads that need no account."""

    def __init__(
        self, what: str, root: Path, layout: str, archives: Sequence[Archive] = (), advice: str = ""
    ) -> None:
        self.archives = archives
        if archives:
            urls = "".join(f"\n    {archive.url}" for archive in archives)
            advice = f"{advice} Add data.download=true, or get it yourself from:{urls}".lstrip()
        lines = "".join(f"\n    {line}" for line in layout.splitlines())
        super().__init__(
            f"Found no {what} in {root.absolute()}. {advice}\n"
            f"Set data.root to a folder that holds:{lines}"
        )

    def __reduce__(self) -> tuple[type[UserError], tuple[str]]:
        return UserError, (str(self),)  # ranks and workers pass errors on by pickling them


class MissingTrain(MissingData):
    """Only the training split is missing, and `data_set` has the rest."""

    def __init__(self, missing: MissingData, data_set: DataSet) -> None:
        advice = "The validation split is there, and is enough for leanseg check and evaluate."
        UserError.__init__(self, f"{missing}\n{advice}")
        note = "Found no training split, so only the validation split is read."
        self.archives = missing.archives
        self.data_set = replace(data_set, notes=(*data_set.notes, note))


def with_downloads(read: Callable[[], DataSet], root: Path) -> DataSet:
    """Reads the data set, and first fetches just the parts that it finds missing."""
    tried: list[Archive] = []
    while True:
        try:
            return read()
        except MissingData as missing:
            wanted = [archive for archive in missing.archives if archive not in tried]
            if not missing.archives:
                raise
            if not wanted:
                place = root / next(iter(missing.archives[-1].folders.values()))
                raise UserError(
                    f"{place} is there, but not whole, and a download never overwrites it. "
                    "Move it away, and run this again."
                ) from None
        for archive in wanted:
            fetch(archive, root)
        tried += wanted


def fetch(archive: Archive, root: Path) -> None:
    """Downloads and unpacks an archive. A folder appears only once whole, and replaces none."""
    work = root / ".download"
    try:
        work.mkdir(parents=True, exist_ok=True)
        with FileLock(work / "lock"):  # every rank gets here; the first does the work
            places = {inner: root / place for inner, place in archive.folders.items()}
            missing = {inner: place for inner, place in places.items() if not any(place.glob("*"))}
            if missing:
                file = _download(archive, work)
                _unpack(file, work / "unpacked", missing)
                file.unlink()
    except OSError as error:
        raise UserError(
            f"Cannot store the download in {root}: {error}. Set data.root to a folder with room."
        ) from error


def _download(archive: Archive, folder: Path) -> Path:
    import pooch
    from requests import RequestException

    print(f"Downloading {archive.url}", file=sys.stderr)
    pooch.get_logger().setLevel("WARNING")
    name, bar = archive.url.rsplit("/", 1)[1], sys.stderr.isatty()
    try:
        return Path(pooch.retrieve(archive.url, archive.checksum, name, folder, progressbar=bar))
    except RequestException as error:
        reason = f"Could not download {archive.url}: {error}"
    except ValueError:
        reason = f"{archive.url} does not have the checksum {archive.checksum}, and was deleted"
    raise UserError(f"{reason}. Try again, or get it by hand and save it as {folder / name}.")


def _unpack(file: Path, scratch: Path, places: Mapping[str, Path]) -> None:
    shutil.rmtree(scratch, ignore_errors=True)  # left by a run that was killed
    try:
        if file.suffix == ".zip":
            with zipfile.ZipFile(file) as zipped:
                zipped.extractall(scratch)
        elif hasattr(tarfile, "data_filter"):
            with tarfile.open(file) as tar:
                tar.extractall(scratch, filter="data")  # nothing lands outside the folder
        else:
            raise UserError(f"Unpacking {file} safely needs Python 3.11.4. Unpack it by hand.")
        for inner, place in places.items():
            if not (scratch / inner).is_dir():
                raise tarfile.ReadError(f"it has no folder {inner}")
            place.parent.mkdir(parents=True, exist_ok=True)
            if place.is_dir():
                place.rmdir()  # an empty one
            (scratch / inner).rename(place)
    except (zipfile.BadZipFile, tarfile.TarError, EOFError) as error:
        file.unlink()
        raise UserError(
            f"The download {file.name} cannot be unpacked ({error}), and was deleted. "
            "Try again, or get the data set by hand."
        ) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
