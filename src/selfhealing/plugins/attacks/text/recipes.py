"""TextAttack's recipes (Morris et al., 2020), exactly as it builds them."""

import logging
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any, ClassVar
from unittest.mock import mock_open, patch

import torch
from pydantic import Field, PositiveInt
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from torch import Tensor

from selfhealing.api.errors import AttackError, InputError, brief, unknown
from selfhealing.api.options import Number, Plugin
from selfhealing.api.reader import Text, TextTarget
from selfhealing.api.tasks import Targeted
from selfhealing.api.words import WORD

_PROBE = "the acting in this wonderful little film is remarkably good and the story moves quickly"
_MODULES = {
    "tensorflow_hub": "tensorflow tensorflow-hub",
    "sentence_transformers": "sentence-transformers",
}
"""What to install for each module that a recipe may import."""
_checked: set[str] = set()


@cache
def load_textattack() -> None:
    """Import TextAttack, even without NLTK's stop words.

    It reads them at import for its augmenters, which we never use. The stand-in is gone
    afterwards, so a recipe that needs the real list still fails without it.
    """
    corpus = import_module("nltk.corpus")
    with ExitStack() as stack:
        try:
            corpus.stopwords.words("english")
        except LookupError:
            stand_in = SimpleNamespace(words=lambda _language: ENGLISH_STOP_WORDS)
            stack.enter_context(patch.dict(vars(corpus), stopwords=stand_in))
        import_module("textattack")
    import_module("textattack.shared").logger.setLevel(logging.ERROR)


def _set_attributes(holder: object, **values: object) -> None:
    """Set attributes that `holder` must have already, so that none is silently ignored.

    A recipe builds its own goal, so limits go in afterwards.
    """
    for name, value in values.items():
        if not hasattr(holder, name):
            raise AttackError(f"this release of TextAttack has no {name}: install 0.3.11")
        setattr(holder, name, value)


class ThroughTextAttack(Plugin):
    """Runs an attack that TextAttack builds, one text at a time."""

    queries: PositiveInt | None = None
    """Passes through the model per text. The default is no limit."""
    words: Number = Field(default=1.0, gt=0, le=1)
    """The share of a text's words that may change, on top of the attack's own constraints."""

    modules: ClassVar[tuple[str, ...]] = ()
    corpora: ClassVar[tuple[str, ...]] = ()
    """The NLTK data that it reads."""
    instead: ClassVar[str] = "edits"
    """The attack to suggest where this one can't run."""

    def build(self, wrapper: Any) -> Any:
        """Build the `textattack.Attack` on `wrapper`."""
        raise NotImplementedError

    def check(self) -> None:
        """Edit one sentence without a model, which fetches or misses every resource."""
        key = repr(self)
        if key in _checked:
            return
        lacking = [_MODULES[name] for name in self.modules if find_spec(name) is None]
        advice = []
        if lacking:
            cause = "packages are missing"
            advice.append(f"pip install {' '.join(lacking)}")
        else:
            try:
                self._rehearse()
                _checked.add(key)
                return
            except InputError:
                raise
            except Exception as error:  # downloads and loaders fail in many ways
                cause = "NLTK data is missing" if type(error) is LookupError else brief(error)[:160]
        if self.corpora:
            advice.append(f"python -m nltk.downloader {' '.join(self.corpora)}")
        advice.append("run it once with a network, for its own downloads")
        raise InputError(f"it can't run ({cause}): {', then '.join(advice)}; or use {self.instead}")

    def rewrite(self, target: TextTarget, texts: Sequence[Text], labels: Tensor) -> list[Text]:
        if labels.ndim != 1:
            raise InputError("TextAttack's attacks need one label for each text: use edits")
        load_textattack()
        from selfhealing.plugins.attacks.text.wrapper import WithinShare, Witness, Wrapper, as_text

        wrapper = Wrapper(target)
        attack = self._built(wrapper)
        targeted = isinstance(target.criterion, Targeted)
        attack.constraints.append(Witness(target))
        attack.constraints.insert(0, WithinShare(self.words))
        _set_attributes(
            attack.goal_function, query_budget=self.queries or torch.inf, batch_size=256
        )
        rewritten = list(texts)
        for row, (text, label) in enumerate(zip(texts, labels.tolist(), strict=True)):
            # Its searches fail on a text with no word, or with no query left after the first.
            if self.queries != 1 and WORD.search(text[-1]):
                names = ("premise", "hypothesis") if len(text) == 2 else ("text",)
                if targeted:  # the label is the target, and TextAttack wants the present class
                    wrapper.aim, label = label, 0
                result = attack.attack(OrderedDict(zip(names, text, strict=True)), label)
                rewritten[row] = as_text(result.perturbed_result.attacked_text.tokenizer_input)
        return rewritten

    def _built(self, wrapper: Any) -> Any:
        from textattack.goal_functions import UntargetedClassification

        attack = self.build(wrapper)
        if not isinstance(attack.goal_function, UntargetedClassification):
            raise InputError("this recipe's goal isn't a wrong class, so it measures no robustness")
        return attack

    def _rehearse(self) -> None:
        load_textattack()
        from textattack.shared import AttackedText

        attack = self._built(SimpleNamespace(model=torch.nn.Identity(), max_length=64))
        text = AttackedText(_PROBE)
        attack.get_transformations(text, original_text=text)


class AnyRecipe(ThroughTextAttack):
    """Any recipe, by TextAttack's own name for it."""

    recipe: str
    """TextAttack's name for it, such as `bae`."""

    def build(self, wrapper: Any) -> Any:
        from textattack.attack_args import ATTACK_RECIPE_NAMES

        if self.recipe not in ATTACK_RECIPE_NAMES:
            raise unknown("recipe", self.recipe, ATTACK_RECIPE_NAMES)
        with _without_homoglyph_table() if self.recipe == "textbugger" else nullcontext():
            return resolve_name(ATTACK_RECIPE_NAMES[self.recipe]).build(wrapper)


def _without_homoglyph_table() -> AbstractContextManager[object]:
    """Stand in for a file that TextAttack 0.3.11 reads and its wheel lacks.

    Only another recipe uses the content.
    """
    from textattack.transformations import WordSwapHomoglyphSwap

    if version("textattack") != "0.3.11":
        return nullcontext()
    return patch(f"{WordSwapHomoglyphSwap.__module__}.open", mock_open(), create=True)


class _Named(ThroughTextAttack):
    def build(self, wrapper: Any) -> Any:
        return AnyRecipe(recipe=type(self).__name__.lower()).build(wrapper)


_TAGGER = ("averaged_perceptron_tagger_eng", "universal_tagset")


class A2T(_Named):
    modules = ("sentence_transformers",)
    corpora = ("stopwords", *_TAGGER)
    instead = "mlm-gradient"


class PSO(_Named):
    corpora = ("stopwords",)
    instead = "wordnet-saliency"


class TextBugger(_Named):
    modules = ("tensorflow_hub",)
    corpora = ("stopwords",)
    instead = "char-swaps"


class TextFooler(_Named):
    modules = ("tensorflow_hub",)
    corpora = _TAGGER
    instead = "wordnet-minilm"


class DeepWordBug(_Named):
    corpora = ("stopwords",)
    instead = "char-swaps"


class PWWS(_Named):
    corpora = ("stopwords", "wordnet", "omw-1.4")
    instead = "wordnet-saliency"
