"""Synonyms from WordNet 3 (Miller, 1995), and the attack that swaps words for them."""

import re
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from selfhealing.api.errors import InputError, brief
from selfhealing.api.options import Options, UserPath
from selfhealing.datasets.download import fetch
from selfhealing.plugins.attacks.text.edits import Edits

_INSTALLED = Path("/usr/share/wordnet")
_ARCHIVE = (
    "wordnet/WNdb-3.0.tar.gz",
    "https://wordnetcode.princeton.edu/3.0/WNdb-3.0.tar.gz",
    "sha256:658b1ba191f5f98c2e9bae3e25c186013158f30ef779f191d2a44e5d25046dc8",
)
_FILES = tuple(f"data.{part}" for part in ("noun", "verb", "adj", "adv"))


class WordNet:
    """WordNet's senses, by word. NLTK's reader refuses Debian's copy, which lacks `lexnames`."""

    def __init__(self, source: Path) -> None:
        self._senses = defaultdict(list)
        try:
            for sense in _senses(source):
                for word in sense:
                    self._senses[word.lower()].append(sense)
        except (OSError, EOFError, LookupError, ValueError, tarfile.TarError) as error:
            raise InputError(f"{source} holds no WordNet 3 database: {brief(error)}") from None

    def synonyms(self, word: str) -> list[str]:
        """Return every single word that shares a sense with `word`, or with its base form."""
        from lemminflect import getAllLemmas  # it imports spaCy if it can, which takes seconds

        lower_case = word.lower()
        forms = {
            lower_case,
            *(base for bases in getAllLemmas(lower_case).values() for base in bases),
        }
        related = {
            other for form in forms for sense in self._senses.get(form, ()) for other in sense
        }
        return sorted(other for other in related if other.isalpha() and other.lower() != lower_case)


class UsesWordNet(Options):
    wordnet: UserPath | None = None
    """A folder of WordNet 3's database files, or Princeton's archive of them. The default is
    Debian's folder, or else the archive, which is downloaded to the data folder."""

    def database(self) -> WordNet:
        """Open WordNet, after downloading it if there is no copy."""
        if self.wordnet is not None or (_INSTALLED / _FILES[0]).is_file():
            return _opened(self.wordnet or _INSTALLED)
        try:
            archive = fetch(*_ARCHIVE)
        except InputError as error:
            raise InputError(f"it needs WordNet (apt install wordnet-base), but {error}") from None
        return _opened(archive)


class SynonymSwaps(Edits, UsesWordNet):
    """The search of `edits`, on WordNet's synonyms and on other forms of the same word.

    As in PWWS (Ren et al., 2019), a synonym may be of any of the word's senses.

    It spares stop words, and many swaps bend the meaning. WordNet is downloaded unless Debian's
    `wordnet-base` is installed or `wordnet` names its folder.
    """

    characters: bool = False
    """Whether to try typing slips as well."""

    def check(self) -> None:
        self.database()

    def swaps(self, word: str) -> Sequence[str]:
        if word.lower() in ENGLISH_STOP_WORDS:  # WordNet has "inch" for "in"
            return ()
        synonyms = (synonym for synonym in self.database().synonyms(word) if synonym.islower())
        return [synonym.capitalize() if word.istitle() else synonym for synonym in synonyms]


_opened = cache(WordNet)


def _senses(source: Path) -> Iterator[list[str]]:
    """Yield the words of each sense.

    A line is: offset, file, type, the number of words in hex, then each word and an id.
    """
    for content in _contents(source):
        for line in content.decode().splitlines():
            if not line.startswith(" "):  # the licence
                fields = line.split()
                words = fields[4 : 4 + 2 * int(fields[3], 16) : 2]
                yield [re.sub(r"\(\w+\)$", "", word) for word in words]


def _contents(source: Path) -> list[bytes]:
    if source.is_dir():
        return [(source / name).read_bytes() for name in _FILES]
    with tarfile.open(source) as archive:
        members = (archive.extractfile(f"dict/{name}") for name in _FILES)
        return [member.read() for member in members if member]
