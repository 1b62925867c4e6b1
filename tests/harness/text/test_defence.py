"""`heal(threat=...)` on texts, and the attacks that must see through it."""

import copy
import itertools
import json
import logging
import pickle
import string
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import selfhealing as sh
from selfhealing._internal.registry.lookup import build
from selfhealing.api.cost import Allowance, CleanCost
from selfhealing.api.reader import Reader, TextTarget
from selfhealing.harness.core.identity import weights_digest
from selfhealing.harness.text.lexicon import Lexicon, word_weights
from selfhealing.harness.text.speller import Pieces, Speller
from selfhealing.harness.text.votes import Ballots, best_scale
from selfhealing.harness.text.word_control import WordControl
from selfhealing.plugins.attacks.text.edits import Edits

EDITS = {"threat": "edits", "max_drop": 0.05}
"""There are too few reviews to show the default allowance."""


@pytest.fixture(scope="module")
def healed(trained, tokenizer, reviews):
    before = weights_digest(trained)
    found = sh.heal(trained, reviews, tokenizer=tokenizer, **EDITS)
    assert weights_digest(trained) == before
    return found


def logits(model, tokenizer, texts):
    return model(**tokenizer(texts, padding=True, return_tensors="pt")).logits


def every_slip(word):
    letters = string.ascii_lowercase
    for head, tail in ((word[:at], word[at:]) for at in range(1, len(word) + 1)):
        yield from (head + c + rest for c in letters for rest in (tail, tail[1:]))
        yield from (head + tail[1:], head + tail[1::-1] + tail[2:])


@pytest.mark.slow
def test_it_holds_where_the_plain_model_falls(healed, tokenizer, reviews):
    result = sh.evaluate(
        healed, (reviews[0][:30], reviews[1][:30]), threat="edits", tokenizer=tokenizer
    )
    assert result.clean.value == 1
    assert result.robust.value >= result.baseline.robust.value + 0.4
    assert result.trusted
    assert healed.recipe.tuning["drop"] <= 0.02


@pytest.mark.parametrize("attack", ["single-slip", {"name": "edits", "queries": 6}])
def test_attacks_find_the_few_slips_that_the_defence_misreads(attack, healed, trained, tokenizer):
    """`borng` is a slip of both words, and goes to the heavier. Few others of 600 slips do."""
    words = {"the": 1.0, "boring": 1.0, "borngs": 9.0, "great": 1.0, "plot": 1.0}
    speller = Speller(healed.speller.pieces, Lexicon(words))
    votes = torch.zeros(6, 2).index_put_((torch.tensor(3), torch.tensor(1)), torch.tensor(99.0))
    model, texts = (
        healed.with_outer(WordControl(speller, votes)),
        ["the boring plot", "the great plot"],
    )
    known = [
        all(logits(model, tokenizer, [f"the {s} plot" for s in every_slip(w)]).argmax(1) == label)
        for label, w in enumerate(["boring", "great"])
    ]
    closed = Reader(model, tokenizer)
    found = sh.evaluate(model, (texts, [0, 1]), tokenizer=tokenizer, attacks=[attack])
    assert found.samples["robust"].tolist() == known == [False, True]
    target = TextTarget(closed)
    Edits().rewrite(target, [(texts[1],)], torch.tensor([1]))
    assert target.forward < 5  # every slip is undone, so none costs a query


def test_it_saves_loads_and_serves_raw_strings_without_a_warning(
    healed, trained, tokenizer, tmp_path, caplog, monkeypatch
):
    voting = healed.with_outer(
        WordControl(healed.speller, torch.randn(1 + len(healed.speller.lexicon.weights), 2))
    )
    sh.save(voting, tmp_path / "words")
    loaded, texts = sh.load(tmp_path / "words", trained), ["the plot was sueprb", "awfl", ""]
    clean = logits(voting, tokenizer, ["the plot was superb", "awful", ""])
    torch.testing.assert_close(logits(loaded, tokenizer, texts), clean)
    torch.testing.assert_close(logits(pickle.loads(pickle.dumps(loaded)), tokenizer, texts), clean)
    assert not torch.allclose(
        logits(healed.with_outer(WordControl(healed.speller)), tokenizer, texts), clean
    )
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    served = transformers.pipeline("text-classification", loaded, tokenizer=tokenizer)(texts)
    assert [each["score"] for each in served] == pytest.approx(clean.softmax(1).amax(1).tolist())
    assert not [each for each in caplog.messages if not each.startswith("Device set")]


def test_a_graph_that_would_lack_the_words_control_is_refused(healed, tokenizer, tmp_path):
    with pytest.raises(sh.InputError, match="mends words"):
        sh.export(healed, tmp_path / "a.pt2", tokenizer(["a", "b"], return_tensors="pt"))


def test_padding_and_batch_mates_change_nothing(healed, tokenizer, reviews):
    texts = ["grreat", " ".join(reviews[0][:3]) + " zzzzqq", "a dreadfull flim"]
    alone = torch.cat([logits(healed, tokenizer, [text]) for text in texts])
    torch.testing.assert_close(logits(healed, tokenizer, texts), alone)


@pytest.mark.parametrize("split", [pre_tokenizers.ByteLevel(False), pre_tokenizers.Metaspace()])
def test_mended_ids_are_the_tokenizers_own_for_the_mended_text(split):
    text = "The film was great , and the Story is well made : 42 GREAT naïve"
    own = Tokenizer(models.BPE())
    own.pre_tokenizer = split
    alphabet = [*string.ascii_letters, "Ġ" if isinstance(split, pre_tokenizers.ByteLevel) else "▁"]
    own.train_from_iterator([text], trainers.BpeTrainer(vocab_size=90, initial_alphabet=alphabet))
    pieces = Pieces(own.to_str())
    lexicon = Lexicon(dict.fromkeys(pieces.words(own.encode(text).ids), 1.0), drop=True)
    slipped = "Teh flim was grEat , and the Stroy is wellmade zzzz : 42 GRAET naïve"
    for given in (text, slipped):
        assert Speller(pieces, lexicon)(own.encode(given).ids)[0] == own.encode(text).ids


def test_the_worst_tally_is_what_trying_every_edit_gives():
    votes = torch.cat([torch.zeros(1), torch.randn(5)])[:, None] * torch.tensor([-1.0, 1.0])
    edits = {1: [1, 2], 2: [2, 0, 5], 3: [3, 4], 4: [4, 1, 3]}
    reach = torch.tensor([(word, other) for word in edits for other in edits[word]]).T
    ballots = Ballots(torch.tensor([[1, 2, 3, 4, 0]] * 2), torch.arange(2), torch.tensor([2, 1]))
    _, worst = ballots.tallies(votes, reach)
    for label, budget in enumerate((2, 1)):
        texts = itertools.product(*edits.values())
        allowed = [t for t in texts if sum(a != b for a, b in zip(t, edits, strict=True)) <= budget]
        known = max(votes[list(t)].sum(0).diff() * (1 - 2 * label) for t in allowed)
        torch.testing.assert_close(worst[label].diff() * (1 - 2 * label), known)


def test_too_few_texts_for_the_allowance_change_nothing(trained, tokenizer, reviews):
    with pytest.warns(UserWarning, match="give about 298 distinct samples"):
        healed = sh.heal(trained, reviews, tokenizer=tokenizer, threat="edits")
    texts = [*reviews[0][:20], "the plot was sueprb"]
    torch.testing.assert_close(logits(healed, tokenizer, texts), logits(trained, tokenizer, texts))


def test_a_rare_word_is_known_only_if_a_dictionary_has_it():
    texts = [["kowalski", "dithering"], *[["vloggy", str(number)] for number in range(5)]]
    assert word_weights(texts, [0, 1] * 3, ["film"]).keys() == {"film", "dithering", "vloggy"}


def test_votes_are_safe_at_twice_their_weight():
    """The votes spoil a tenth of the texts from a weight of 4, and protect the rest from 2/left."""
    scores, labels = torch.tensor([[4.0, 0]] * 500), torch.zeros(500).long()
    tally = torch.tensor([[1.0, 0]] * 450 + [[0, 1.0]] * 50)

    def cost(voted):
        lost = voted.argmax(1).float()
        return CleanCost(lost, torch.arange(500), labels, lost)

    def scale(left):
        return best_scale((tally, left * tally), scores, labels, cost, Allowance(0.02))

    assert 2 / 1.2 < scale(left=1.2) <= 2
    assert scale(left=0.8) == 0


def test_training_moves_the_controller_and_stops_with_its_minutes(trained, tokenizer, reviews):
    model, data = copy.deepcopy(trained), [(text,) for text in reviews[0]]
    model.classifier.weight.data *= 0.1  # unsure, so that there is something to learn
    trainer = {"samples": 10**6, "learning_rate": 0.01}
    healed = sh.heal(model, reviews, tokenizer=tokenizer, **EDITS, trainer=trainer, minutes=0.01)
    labels = torch.tensor(reviews[1])
    before, after = (
        TextTarget(Reader(m, tokenizer)).margins(data, labels) for m in (model, healed)
    )
    assert not torch.allclose(before, after, atol=1e-3)


@pytest.mark.slow
def test_a_defences_figures_do_not_depend_on_the_others_in_the_run(
    saved, reviews, command, tmp_path
):
    pd.DataFrame({"text": reviews[0], "label": reviews[1]}).to_csv(tmp_path / "a.csv", index=False)
    common = f"data = 'a.csv'\nmodel = '{saved}'\nsamples = 16\n"
    common += "threats = [{name = 'edits', queries = 20}]\n"
    pd_row, fitted = (
        "{name = 'PD', preset = 'paper-pid'}",
        "{name = 'fitted', threat = 'edits', max_drop = 0.08}",
    )
    found = []
    for name, defences in (("one", [pd_row]), ("two", [fitted, pd_row])):
        (tmp_path / "exp.toml").write_text(f"{common}defences = [{', '.join(defences)}]")
        status, shown, stderr = command(
            "run", tmp_path / "exp.toml", "--out", tmp_path / name, "--json"
        )
        assert status == 0, stderr
        found.append({row["defence"]: row["robust"] for row in json.loads(shown)["rows"]})
    assert found[1].pop("fitted")["value"] > found[1]["none"]["value"]
    assert found[0] == found[1]


@pytest.mark.parametrize("name", ["edits", "pid"])
def test_a_format_1_controller_gives_the_scores_that_it_did(name, tiny):
    folder, model = Path(__file__).parents[2] / "stored/format-1/text", tiny("distilbert")
    model.load_state_dict(load_file(folder / "weights.safetensors"))
    known, healed = (
        load_file(folder / "scores.safetensors"),
        sh.load(folder / f"{name}.safetensors", model),
    )
    found = healed(input_ids=known["input_ids"], attention_mask=known["attention_mask"]).logits
    torch.testing.assert_close(found, known[name], atol=1e-4, rtol=1e-4)
    assert type(healed) is sh.Healed


def test_a_path_is_read_as_for_tensors(trained, tokenizer, reviews, tmp_path):
    names = [trained.config.id2label[label] for label in reviews[1]]
    pd.DataFrame({"text": reviews[0], "label": names}).to_csv(tmp_path / "a.csv", index=False)
    part = build("dataset", {"name": "texts", "path": tmp_path / "a.csv"}).texts().train
    options = {"tokenizer": tokenizer, "embedding": {"name": "tucker", "rank": 8}}
    by_path, by_hand = (sh.heal(trained, data, **options) for data in (tmp_path / "a.csv", part))
    torch.testing.assert_close(*(logits(m, tokenizer, reviews[0][:5]) for m in (by_path, by_hand)))


def test_a_peft_model_is_fitted_against_a_threat(trained, tokenizer, reviews, tmp_path):
    settings = LoraConfig(target_modules=["q_lin"], task_type="SEQ_CLS")
    model = get_peft_model(copy.deepcopy(trained), settings)
    before = weights_digest(model)
    sh.save(sh.heal(model, reviews, tokenizer=tokenizer, **EDITS), tmp_path / "a")
    healed = sh.load(tmp_path / "a", model)
    assert logits(healed, tokenizer, ["it was sueprb", "awfl"]).argmax(1).tolist() == [1, 0]
    assert weights_digest(model) == before


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"bounds": (0, 2)}, "bounds doesn't apply to texts"),
        ({"batch_size": 4}, "batch_size doesn't apply to the method text-"),
        ({"smoothing": {"sigma": 1}}, "smoothing doesn't apply to texts"),
        ({"eps": 0.1}, "not a norm"),
        ({"threat": "edits", "trainer": "lora"}, "would ignore the threat"),
        ({"threat": "edits", "trainer": {"attack": "single-slip"}}, "an attack of its own"),
        ({"threat": "edits", "trainer": {"minutes": 2}, "minutes": 1}, "minutes .*differ"),
    ],
)
def test_an_option_that_would_be_dropped_is_refused(trained, tokenizer, reviews, given, cause):
    with pytest.raises(sh.InputError, match=cause):
        sh.heal(trained, reviews, tokenizer=tokenizer, **given)
