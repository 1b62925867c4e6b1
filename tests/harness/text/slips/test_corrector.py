"""The corrector by itself: its model of slips, and what it mends and leaves alone."""

import json
import zlib
from collections import Counter
from random import Random

import pytest
import transformers
from rapidfuzz.distance import OSA
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import selfhealing as sh
from selfhealing.harness.text.slips.channel import chance_of, misspelt
from selfhealing.harness.text.slips.corrector import Corrector
from selfhealing.harness.text.slips.neighbours import Neighbours
from selfhealing.harness.text.slips.threat import Slips
from selfhealing.harness.text.speller import Pieces

OPENINGS = ["The film", "This story", "A letter", "The music", "Her first book", "His acting"]
MIDDLES = ["was", "is", "seemed", "didn't look", "came from London and was"]
ENDINGS = ["very good", "beautiful", "boring", "a waste of time", "wonderful", "terrible"]
CLEAN = [f"{a} {b} {c}." for a in OPENINGS for b in MIDDLES for c in ENDINGS]
PRIVATE = "Ask Zorblatt Quuxington about the purple giraffe."


@pytest.fixture(scope="module", params=["byte-level", "metaspace", "wordpiece"])
def cased(request):
    """A cased tokenizer, and a corrector that is fitted with it."""
    letters = [chr(code) for code in range(33, 127)] + list("äöüßéè")
    if request.param == "wordpiece":
        words = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        words.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(special_tokens=["[UNK]"], show_progress=False)
    else:
        words = Tokenizer(models.BPE())
        splits = [pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()]
        words.pre_tokenizer = pre_tokenizers.Sequence(splits)
        if request.param == "byte-level":
            words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(show_progress=False)
    words.train_from_iterator([*CLEAN, *(f"{letter} {2 * letter}" for letter in letters)], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    rows = tokenizer([*CLEAN, *[PRIVATE] * 9])["input_ids"]
    return tokenizer, Corrector.fitted(Pieces.of(tokenizer), rows)


def test_slips_are_mended_under_any_tokenizer(cased):
    tokenizer, corrector = cased
    for written, meant in {
        "The flim was beautifull.": "The film was beautiful.",
        "Teh rnusic was b0ring.": "The music was boring.",
        "The filmwas a wasteof time.": "The film was a waste of time.",
        "THE FILM CAME FROM LONDON.": "The film came from London.",
        "The Film Was Very Good.": "The film was very good.",
        "The fILM was terrible.": "The film was terrible.",
        "The film didnt look wonderfull.": "The film didn't look wonderful.",
        "A lettter came form London.": "A letter came from London.",
        "The fisician was terible at 10am.": "The physician was terrible at 10am.",
    }.items():
        mended = corrector(tokenizer(written)["input_ids"])[0]
        assert tokenizer.convert_ids_to_tokens(mended) == tokenizer.tokenize(meant)


def test_names_rare_words_and_other_languages_stay(cased):
    tokenizer, corrector = cased
    for text in (
        "The film by Krzysztof Kieslowski with Irene Jacob was beautiful.",
        "The WHO and the New York Times didn't like the 15th form.",
        "Der Film war wirklich sehr schön und die Musik hat mir gefallen.",
        "Le film était vraiment très beau et la musique aussi.",
        "Write to @thefilmfan or see thefilmwas.com about the GREAT film.",
        "The stuntwork was wonderful.",
        "The film " + "x" * 5000,
        "",
    ):
        ids = tokenizer(text)["input_ids"]
        assert list(corrector(ids)[0]) == ids, text


def test_a_word_that_ends_inside_a_token_with_a_mark_stays():
    vocabulary = dict.fromkeys(
        ["▁the", "▁film", "▁was", "▁wo", "l.", "▁wonderful", ".", "nderfu", "?"], -1.0
    )
    words = Tokenizer(models.Unigram(list(vocabulary.items()), unk_id=8))
    words.pre_tokenizer = pre_tokenizers.Metaspace()
    corrector = Corrector.fitted(Pieces(words.to_str()), [[0, 1, 2, 5, 6]])
    assert list(corrector([0, 1, 2, 3, 7, 6])[0]) == [0, 1, 2, 5, 6]
    assert list(corrector([0, 1, 2, 3, 7, 4])[0]) == [0, 1, 2, 3, 7, 4]


def test_what_is_saved_holds_no_rare_word_or_pair_of_a_text(cased):
    saved = zlib.decompress(cased[1].packed().numpy().tobytes()).decode()
    assert "zorblatt" not in saved.lower()
    pairs = json.loads(saved)[1][1]
    assert "giraffe" not in pairs["purple"]
    assert pairs["seemed"]["wonderful"] > 0  # six different texts have this one


def test_a_damaged_file_is_refused(cased):
    with pytest.raises(sh.InputError, match="damaged"):
        Corrector.unpacked(cased[1].packed()[:500])


def test_the_chance_of_a_slip_is_about_how_often_it_is_drawn():
    draw, count = Random(0), 1500
    drawn = Counter(misspelt("letter", draw) for _ in range(count))
    for spelling in ("leter", "lettr", "letetr", "lettar"):
        assert 0.5 < chance_of(spelling, "letter") / (drawn[spelling] / count) < 2


def test_the_index_misses_no_word_within_two_edits():
    draw = Random(0)
    words = {"".join(draw.choices("bdflmpé", k=draw.randint(2, 6))): 1.0 for _ in range(150)}
    index, checked = Neighbours(words), 0
    for spelling in {"".join(draw.choices("bdflmpé", k=5)) for _ in range(100)} - words.keys():
        near = {word for word in words if OSA.distance(word, spelling) <= 2}
        assert near <= set(index.of(spelling))
        checked += len(near)
    assert checked > 50


@pytest.mark.parametrize(
    ("kind", "kept"),
    [
        ("case", str.lower),
        ("spaces", lambda text: text.replace(" ", "")),
        ("spelling", lambda text: text.count(" ")),
    ],
)
def test_each_kind_of_slip_changes_only_its_own_part(kind, kept):
    text = "The 2 films, très bons, were shown in 東京 again"
    slipped = Slips(rate=1, kinds=[kind]).slipped(text, Random(0))
    assert slipped != text
    assert kept(slipped) == kept(text)
    assert "2" in slipped and "東京" in slipped
