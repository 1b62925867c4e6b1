"""Where public data sets are kept, and fetching the missing ones from their publishers."""

import os
from pathlib import Path

import pooch
from platformdirs import user_cache_path

from selfhealing.api.errors import InputError


def data_folder() -> Path:
    """The folder that `SELFHEALING_DATA` names, or else one in the platform's cache."""
    named = os.environ.get("SELFHEALING_DATA")
    return Path(named).expanduser() if named else user_cache_path("selfhealing") / "data"


def unpacked(given: Path | None, name: str, home: str) -> Path:
    """The folder of a set that users unpack themselves: `given`, or `name` in the data folder."""
    folder = given or data_folder() / name
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}: get it from {home} and unpack it there")
    return folder


def fetch(name: str, url: str, checksum: str) -> Path:
    """The file `name` in the data folder. One that is already there is used as it is."""
    path = data_folder() / name
    if not path.is_file():
        try:
            downloader = pooch.HTTPDownloader(timeout=30)
            pooch.retrieve(url, checksum, path.name, path.parent, downloader=downloader)
        except (OSError, ValueError) as error:
            cause = "wrong checksum" if isinstance(error, ValueError) else type(error).__name__
            raise InputError(
                f"the download failed ({cause}): get {url} and save it as {path}, "
                "or set SELFHEALING_DATA to the folder that has it"
            ) from None
    return path
