"""Attacks from TextAttack's parts that differ from a recipe, and so have names of their own.

None needs NLTK's data or TensorFlow. All take scikit-learn's stop words.
"""

from typing import Any

from pydantic import Field
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from selfhealing.api.options import Number
from selfhealing.plugins.attacks.text.recipes import ThroughTextAttack
from selfhealing.plugins.attacks.text.wordnet import UsesWordNet


def _attack(wrapper: Any, transformation: Any, ranking: str, *constraints: Any) -> Any:
    """Build a greedy attack that spares stop words, a pair's first text and words it changed."""
    from textattack import Attack, goal_functions, search_methods
    from textattack.constraints import pre_transformation

    rules = [
        pre_transformation.RepeatModification(),
        pre_transformation.StopwordModification(ENGLISH_STOP_WORDS),
        pre_transformation.InputColumnModification(["premise", "hypothesis"], {"premise"}),
    ]
    goal = goal_functions.UntargetedClassification(wrapper)
    return Attack(
        goal, [*rules, *constraints], transformation, search_methods.GreedyWordSwapWIR(ranking)
    )


class CharSwaps(ThroughTextAttack):
    """DeepWordBug (Gao et al., 2018), but for its stop words."""

    def build(self, wrapper: Any) -> Any:
        from textattack import transformations
        from textattack.constraints.overlap import LevenshteinEditDistance

        slips = [
            transformations.WordSwapNeighboringCharacterSwap(),
            transformations.WordSwapRandomCharacterSubstitution(),
            transformations.WordSwapRandomCharacterDeletion(),
            transformations.WordSwapRandomCharacterInsertion(),
        ]
        return _attack(
            wrapper,
            transformations.CompositeTransformation(slips),
            "unk",
            LevenshteinEditDistance(30),
        )


class WordNetSaliency(ThroughTextAttack, UsesWordNet):
    """PWWS (Ren et al., 2019), but for its stop words and its copy of WordNet."""

    def synonyms(self) -> Any:
        from selfhealing.plugins.attacks.text.parts import Synonyms

        return Synonyms(self.database().synonyms)

    def build(self, wrapper: Any) -> Any:
        return _attack(wrapper, self.synonyms(), "weighted-saliency")


class _Similar(ThroughTextAttack):
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """The sentence encoder that judges whether the meaning is kept."""
    similarity: Number = Field(default=0.84, ge=0, le=1)
    """The least cosine between the encodings of a text and of its changed form."""

    def constraint(self) -> Any:
        from selfhealing.plugins.attacks.text.parts import Similarity

        return Similarity(self.encoder, self.similarity)


class WordNetMiniLM(WordNetSaliency, _Similar):
    """TextFooler's search (Jin et al., 2020), on WordNet's synonyms and with another encoder."""

    def build(self, wrapper: Any) -> Any:
        return _attack(wrapper, self.synonyms(), "delete", self.constraint())


class MLMGradient(_Similar):
    """A2T's gradient search (Yoo and Qi, 2021), on a masked language model's candidates.

    Such a model proposes opposites too, so some of its texts truly change their label.
    """

    masked_model: str = "google-bert/bert-base-uncased"
    """The hub model that proposes words."""

    def build(self, wrapper: Any) -> Any:
        from textattack.transformations import WordSwapMaskedLM

        swap = WordSwapMaskedLM("bae", self.masked_model, max_candidates=20, min_confidence=0.0)
        return _attack(wrapper, swap, "gradient", self.constraint())
