import copy
import random
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import selfhealing as sh
from selfhealing.api.reader import Reader, TextTarget
from selfhealing.harness.inputs.labels import check_order
from selfhealing.plugins.attacks.text.edits import Edits
from selfhealing.plugins.attacks.text.recipes import load_textattack

needs_textattack = pytest.mark.skipif(find_spec("textattack") is None, reason="needs TextAttack")
needs_wordnet = pytest.mark.skipif(not Path("/usr/share/wordnet").is_dir(), reason="needs WordNet")
ODD = ["?!...", "", " ", "a", "é 中文 🙂", "great " * 300]


@pytest.fixture
def few(reviews):
    return reviews[0][:20], reviews[1][:20]


@pytest.mark.slow
def test_the_three_numbers_are_what_the_model_gives_on_the_texts(trained, tokenizer, reviews, few):
    healed = sh.heal(trained, reviews, tokenizer=tokenizer, preset="paper-pid")
    result = sh.evaluate(healed, few, threat="edits", tokenizer=tokenizer)

    def accuracy(texts):
        found = healed(**tokenizer(texts, padding=True, return_tensors="pt")).logits.argmax(1)
        return pytest.approx(float((found == torch.tensor(few[1])).float().mean()))

    assert result.clean.value == accuracy(few[0]) == 1
    assert result.oblivious.value == accuracy(
        sh.evaluate(trained, few, threat="edits", tokenizer=tokenizer).adversarial
    )
    assert result.robust.value == accuracy(result.adversarial)
    assert result.robust.value <= 0.5
    assert (
        sh.evaluate(healed, few, threat="edits", tokenizer=tokenizer).adversarial
        == result.adversarial
    )


@pytest.mark.parametrize("queries", [1, 2, 7, 40])
def test_edits_keep_to_their_limits(trained, tokenizer, reviews, queries):
    words = " ".join(["not", *reviews[0][1:8:2]]).split()
    target, pair = TextTarget(Reader(trained, tokenizer)), ("the premise", " ".join(words))
    ((premise, found),) = Edits(queries=queries, words=0.1).rewrite(
        target, [pair], torch.tensor([1])
    )
    changed = [a for a, b in zip(words, found.split(), strict=True) if a != b]
    assert target.forward <= queries
    assert (queries > 1) <= len(changed) <= (len(words) + 2) // 10
    assert premise == "the premise"
    assert "not" not in changed


def test_without_slips_only_forms_of_a_word_are_swapped(trained, tokenizer):
    attack = [Edits(characters=False)]
    result = sh.evaluate(trained, (["the charming film"], [1]), tokenizer=tokenizer, attacks=attack)
    assert result.adversarial == ["the charmed film"]


@pytest.mark.parametrize("queries", [1, 2, 20])
@pytest.mark.parametrize("name", ["edits", pytest.param("char-swaps", marks=needs_textattack)])
def test_odd_texts_and_tiny_budgets_count_as_samples(trained, tokenizer, name, queries):
    reader = Reader(trained, tokenizer)
    labels = reader.scores(reader.encode([(text,) for text in ODD])).argmax(1)
    attacks = [{"name": name, "queries": queries}]
    result = sh.evaluate(trained, (ODD, labels), tokenizer=tokenizer, attacks=attacks)
    assert (result.robust.n, result.clean.value) == (len(ODD), 1)
    assert result.adversarial[:3] == ODD[:3]


def test_labels_go_by_name_and_a_wrong_order_is_refused(trained, tokenizer, few):
    names = [("Negative", "POSITIVE ")[label] for label in few[1]]
    assert (
        sh.evaluate(trained, (few[0], names), tokenizer=tokenizer, effort="quick").clean.value == 1
    )
    with pytest.raises(sh.InputError, match=r"0 → 1 \(positive\), 1 → 0 \(negative\)"):
        sh.evaluate(trained, (few[0], [1 - label for label in few[1]]), tokenizer=tokenizer)
    labels, classes = torch.arange(60) % 3, ["contradiction", "neutral", "entailment"]
    with pytest.raises(sh.InputError, match=r"33%, but 100% .* 0 → 2 \(entailment\), 2 → 0"):
        check_order(2 - labels, labels, classes)
    check_order(torch.zeros(60).long(), (labels > 0).long(), classes)  # merely a bad model


class Guess(Edits):
    """Drops one word at random."""

    def rewrite(self, target, texts, labels):
        words = [text.split() for (text,) in texts]
        return [
            (" ".join(w for w in each if w is not gone),)
            for each in words
            for gone in [random.choice(each)]
        ]


def test_a_defence_that_changes_nothing_makes_no_difference(trained, tokenizer, reviews):
    idle = sh.heal(trained, reviews, tokenizer=tokenizer, embedding={"name": "tucker", "rank": 16})
    weak = [Guess()]
    alone, result = (
        sh.evaluate(m, reviews, tokenizer=tokenizer, attacks=weak) for m in (trained, idle)
    )
    assert (result.comparison.gained, result.comparison.lost) == (0, 0)
    assert result.robust.value < alone.robust.value  # its second search did find more


class Cheat(Edits):
    def rewrite(self, target, texts, labels):
        return [("awful",)] * len(texts)


def test_the_judge_refuses_a_rewrite_past_the_limit(trained, tokenizer, few):
    with pytest.raises(sh.AttackError, match="changed over 20%"):
        sh.evaluate(trained, few, tokenizer=tokenizer, attacks=[Cheat()])


def test_a_random_model_gets_no_verdict(trained, tokenizer, few):
    model = copy.deepcopy(trained)
    model.classifier.register_forward_hook(lambda _m, _a, out: out + torch.rand_like(out))
    assert not sh.evaluate(model, few, tokenizer=tokenizer, effort="quick").trusted


@needs_textattack
@pytest.mark.parametrize(
    "name", ["char-swaps", pytest.param("wordnet-saliency", marks=needs_wordnet)]
)
def test_textattack_breaks_texts_within_our_limit(trained, tokenizer, few, name):
    result = sh.evaluate(trained, few, tokenizer=tokenizer, attacks=[{"name": name, "words": 0.1}])
    assert result.robust.value < 0.7
    for before, after in zip(few[0], result.adversarial, strict=True):
        assert sum(a != b for a, b in zip(before.split(), after.split(), strict=True)) <= 1


@needs_textattack
@pytest.mark.parametrize(
    ("name", "wordnet"),
    [("deepwordbug", False), ("pwws", True), ({"name": "textattack", "recipe": "pruthi"}, False)],
)
def test_a_recipe_runs_or_names_the_data_that_it_lacks(trained, tokenizer, few, name, wordnet):
    load_textattack()
    import nltk

    try:
        nltk.corpus.stopwords.words("english")
        if wordnet:
            nltk.corpus.wordnet.langs()
    except LookupError:
        with pytest.raises(sh.InputError, match="NLTK data is missing"):
            sh.evaluate(trained, few, tokenizer=tokenizer, attacks=[name])
    else:
        assert sh.evaluate(trained, few, tokenizer=tokenizer, attacks=[name]).robust.value < 0.7


@needs_textattack
def test_the_wrapper_agrees_with_textattacks_own(trained, tokenizer):
    load_textattack()
    from textattack.models.wrappers import HuggingFaceModelWrapper

    from selfhealing.plugins.attacks.text.wrapper import Wrapper

    model, short = copy.deepcopy(trained), copy.deepcopy(tokenizer)
    short.model_max_length, texts = 32, ["the film was superb", "awful"]
    model.train = lambda mode=True: model  # the stock gradient turns dropout on
    ours, stock = Wrapper(TextTarget(Reader(model, short))), HuggingFaceModelWrapper(model, short)
    torch.testing.assert_close(ours(texts).float(), stock(texts).softmax(1))
    assert ours.tokenize(texts) == stock.tokenize(texts)
    found, known = (torch.tensor(w.get_grad(texts[0])["gradient"][:6]) for w in (ours, stock))
    assert torch.cosine_similarity(found.flatten(), known.flatten(), 0) > 0.999


@pytest.mark.skipif(find_spec("tensorflow_hub") is not None, reason="TensorFlow is installed")
def test_a_recipe_that_lacks_something_says_what_to_install(trained, tokenizer, few):
    with pytest.raises(sh.InputError, match=r"textfooler.*pip install"):
        sh.evaluate(trained, few, tokenizer=tokenizer, attacks=["textfooler"])
