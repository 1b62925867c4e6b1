"""`heal` on a language model with no threat named."""

import json
import pickle
from random import Random

import pandas as pd
import pytest
import torch
import transformers

import selfhealing as sh
from selfhealing._internal.torch.state import seeded
from selfhealing.api.reader import Reader
from selfhealing.harness.runs.runner import checked_experiment
from selfhealing.harness.text.slips.corrector import Corrector
from selfhealing.harness.text.slips.threat import Slips
from selfhealing.harness.text.speller import Pieces
from selfhealing.plugins.attacks.text.spellings import slips

FEW = {"max_drop": 0.1}
"""There are too few reviews to show the default allowance."""
WRITTEN = ["the plot was sueprb", "the film was quite great", "thefilm was dreadfull", "awful"]
MEANT = ["the plot was superb", "the film was quite great", "the film was dreadful", "awful"]
CLEAN_ROWS = [1, 3]


@pytest.fixture(scope="module")
def healed(trained, tokenizer, reviews):
    return sh.heal(trained, reviews[0], tokenizer=tokenizer, **FEW)


def batch(tokenizer, *texts, **options):
    return tokenizer(*texts, padding=True, return_tensors="pt", **options)


def with_slips(texts):
    draw = Random(1)
    return [Slips(rate=0.6).slipped(text, draw) for text in texts]


def test_slips_are_undone_and_clean_texts_keep_their_bits(healed, trained, tokenizer):
    tokens = batch(tokenizer, WRITTEN)
    scores, plain = healed(**tokens).logits, trained(**tokens).logits
    assert scores[CLEAN_ROWS].equal(plain[CLEAN_ROWS])
    torch.testing.assert_close(scores, trained(**batch(tokenizer, MEANT)).logits)
    assert not torch.allclose(scores, plain)
    alone = torch.cat([healed(batch(tokenizer, [text]).input_ids).logits for text in WRITTEN])
    torch.testing.assert_close(scores, alone)


def test_a_loss_and_a_tuple_are_those_of_the_mended_texts(healed, trained, tokenizer):
    options = {"labels": torch.tensor([1, 1, 0, 0]), "return_dict": False}
    expected = trained(**batch(tokenizer, MEANT), **options)
    torch.testing.assert_close(healed(**batch(tokenizer, WRITTEN), **options), expected)


@pytest.mark.parametrize("kind", ["bert", "roberta", "gpt2", "bart", "t5", "xlnet"])
def test_any_architecture_reads_the_mended_pairs(kind, healed, tiny, tokenizer):
    model = tiny(kind)
    control = type(healed.outer)(healed.speller, healed.calibration, 128)
    other = sh.Healed(model, healed.sites, healed.law, healed.recipe).with_outer(control)
    reader = Reader(model, tokenizer)
    written, meant = (
        reader.collate(reader.encode(list(zip(texts, texts[1:2] * 4, strict=True))))
        for texts in (WRITTEN, MEANT)
    )
    if kind == "xlnet":  # it reads its last position
        written, meant = (
            batch(tokenizer, texts, padding_side="left") for texts in (WRITTEN, MEANT)
        )
    torch.testing.assert_close(other(**written).logits, model(**meant).logits)


def test_the_summary_says_what_it_does(healed):
    summary = healed.summary()
    assert (summary["method"], summary["drop"], summary["changed"]) == ("text-slips", 0, 0)
    assert 0 < summary["drop_bound"] <= FEW["max_drop"]
    assert summary["won_back"] > 0.5
    assert "slips are mended" in healed.describe()[0]


def test_it_saves_loads_pickles_and_serves(healed, trained, tokenizer, tmp_path):
    sh.save(healed, tmp_path / "slips")
    tokens = batch(tokenizer, WRITTEN)
    for copy in (sh.load(tmp_path / "slips", trained), pickle.loads(pickle.dumps(healed))):
        assert copy(**tokens).logits.equal(healed(**tokens).logits)
        assert copy.p_values(WRITTEN).equal(healed.p_values(**tokens))
    served = transformers.pipeline("text-classification", healed, tokenizer=tokenizer)(WRITTEN)
    assert [answer["label"] for answer in served] == ["positive"] * 2 + ["negative"] * 2
    with pytest.raises(sh.InputError, match="mends words"):
        sh.export(healed, tmp_path / "a.pt2", tokens)


def test_p_values_are_uniform_on_new_clean_texts_and_small_under_slips(healed, reviews):
    draw = Random(5)
    fresh = [" ".join(draw.sample(text.split(), len(text.split()))) for text in reviews[0]]
    clean = healed.p_values(fresh)
    assert (clean <= 0.1).float().mean() < 0.2
    assert 0.35 < (clean <= 0.5).float().mean() < 0.65
    assert (healed.p_values(with_slips(fresh[:40])) <= 0.05).float().mean() > 0.8


def test_two_pairs_get_the_p_values_of_their_tokens(healed, tokenizer):
    firsts, seconds = MEANT[:2], ["the plot was quite boring", "teh plto was qiute borng"]
    p_values = healed.p_values(list(zip(firsts, seconds, strict=True)))
    assert p_values.equal(healed.p_values(**batch(tokenizer, firsts, seconds)))
    assert p_values[1] < p_values[0]


def test_a_model_that_needs_a_decoders_input_is_refused(tiny, tokenizer, reviews):
    with pytest.raises(sh.InputError, match="fails on token ids"):
        sh.heal(tiny("t5").transformer, reviews[0], tokenizer=tokenizer)


def test_both_models_meet_the_same_slips_in_an_evaluation(healed, trained, tokenizer, reviews):
    data, threat = (reviews[0][:60], reviews[1][:60]), {"name": "slips", "rate": 0.8}
    result = sh.evaluate(healed, data, threat=threat, tokenizer=tokenizer)
    slipped = [Slips(rate=0.8).slipped(text, Random(repr((0, text)))) for text in data[0]]
    for model, figures in ((healed, result), (trained, result.baseline)):
        right = model(**batch(tokenizer, slipped)).logits.argmax(1) == torch.tensor(data[1])
        assert figures.samples["robust"].tolist() == right.tolist()
    assert result.robust.value > result.baseline.robust.value


def test_an_exhaustive_attack_finds_what_brute_force_does(healed, tokenizer):
    texts, labels = ["great", "was awful", "superb"], [1, 0, 1]
    result = sh.evaluate(healed, (texts, labels), attacks=["single-slip"], tokenizer=tokenizer)
    for text, label, robust in zip(texts, labels, result.samples["robust"], strict=True):
        versions = [text.replace(word, slip) for word in text.split() for slip in slips(word)]
        assert robust == (healed(**batch(tokenizer, versions)).logits.argmax(1) == label).all()


def test_tokenized_texts_with_labels_are_fitted_too(trained, tokenizer, reviews):
    data = batch(tokenizer, reviews[0]), reviews[1]
    healed = sh.heal(trained, data, tokenizer=tokenizer, minutes=1, **FEW)
    expected = trained(**batch(tokenizer, MEANT)).logits
    torch.testing.assert_close(healed(**batch(tokenizer, WRITTEN)).logits, expected)


def test_the_band_widens_until_mending_keeps_to_max_drop(trained, tokenizer, reviews):
    """In a few texts a misspelt word is no slip: the label is what the model gives that text."""
    draw = Random(0)
    odd = [f"the {slip} plot" for slip in draw.sample(sorted(slips("charming")), 300)]
    odd = [text for text in odd if trained(**batch(tokenizer, [text])).logits.argmax() == 0][:14]
    texts = [f"{text} {ending}" for text in reviews[0] for ending in ("film", "plot")] + odd
    wide, narrow = (sh.heal(trained, texts, tokenizer=tokenizer, max_drop=x) for x in (0.02, 0.2))
    assert wide.summary()["drop"] < narrow.summary()["drop"]
    assert wide.summary()["drop_bound"] <= 0.02
    assert wide.summary()["dead_band"] > narrow.summary()["dead_band"]


def test_it_does_nothing_where_it_cannot_help_or_be_checked(trained, tiny, tokenizer, reviews):
    deaf = tiny("bert")
    deaf.classifier.weight.data.zero_()
    for model, options, cause in ((deaf, FEW, "no nearer"), (trained, {}, "too few samples")):
        with pytest.warns(UserWarning, match=f"{cause}.*does nothing"):
            healed = sh.heal(model, reviews[0], tokenizer=tokenizer, **options)
        ids = tokenizer(WRITTEN[0])["input_ids"]
        assert healed.speller(ids)[0] == ids
        assert "none is mended" in healed.describe()[0]


@pytest.mark.parametrize(
    "arguments", [{"method": "subspace"}, {"controller": "pid"}, {"sites": "word-embeddings"}]
)
def test_the_dissertations_method_is_still_reached(arguments, trained, tokenizer, reviews):
    healed = sh.heal(trained, reviews, tokenizer=tokenizer, max_drop=0.15, **arguments)
    assert healed.summary()["method"] == "text-subspace"


def test_a_text_that_recurs_in_many_pairs_is_not_saved(tokenizer, reviews):
    rows = tokenizer(["zorblatt was quuxing"] * 20, reviews[0][:20])["input_ids"]
    model = Corrector.fitted(Pieces.of(tokenizer), rows).decoder.model
    assert "zorblatt" not in model.words
    assert "quuxing" not in model.pairs["was"]


def test_labels_in_the_wrong_order_are_refused(trained, tokenizer, reviews):
    with pytest.raises(sh.InputError, match="labels permuted"):
        sh.heal(trained, (reviews[0], [1 - label for label in reviews[1]]), tokenizer=tokenizer)


def test_sites_for_the_words_method_are_refused(trained, tokenizer, reviews):
    with pytest.raises(sh.InputError, match="sites doesn't apply"):
        sh.heal(trained, reviews, tokenizer=tokenizer, method="text-slips", sites="early-blocks")


def test_it_is_an_experiments_default_defence(saved, reviews, command, tmp_path):
    pd.DataFrame({"text": reviews[0], "label": reviews[1]}).to_csv(tmp_path / "a.csv", index=False)
    (file := tmp_path / "exp.toml").write_text(
        f"data = 'a.csv'\nmodel = '{saved}'\ndefences = [{{max_drop = 0.1}}]\n"
        "threats = [{name = 'slips', rate = 0.8}]"
    )
    status, printed, stderr = command("run", file, "--out", tmp_path / "run", "--json")
    assert status == 0, stderr
    plain, healed = json.loads(printed)["rows"]
    assert healed["robust"]["value"] > plain["robust"]["value"]
    resolved = json.loads((tmp_path / "run/experiment.json").read_text())
    assert checked_experiment(resolved, tmp_path, "resolved").defences[0].max_drop == 0.1


@pytest.fixture(scope="module")
def encoder(tiny):
    with seeded(0):
        return tiny("bert").bert


def test_the_callers_own_mask_pools_the_mended_text(encoder, tokenizer, reviews):
    healed = sh.heal(encoder, reviews[0], tokenizer=tokenizer, **FEW)
    assert healed.summary()["unit"] == "the mean distance between two embeddings"
    tokens = batch(tokenizer, WRITTEN)
    output = healed(**tokens)
    states = output.last_hidden_state
    assert states[CLEAN_ROWS].equal(encoder(**tokens).last_hidden_state[CLEAN_ROWS])
    for row, text in enumerate(MEANT):
        expected, real = encoder(**batch(tokenizer, [text])), tokens.attention_mask[row].bool()
        for pooled in (lambda x: x.mean(0), lambda x: x[0], lambda x: x[-1]):
            torch.testing.assert_close(
                pooled(states[row, real]), pooled(expected.last_hidden_state[0])
            )
        torch.testing.assert_close(output.pooler_output[row], expected.pooler_output[0])
    with pytest.raises(sh.InputError, match="without labels"):
        sh.heal(encoder, reviews, tokenizer=tokenizer)


def test_padding_is_no_part_of_a_texts_vector(encoder, tokenizer):
    reader = Reader(encoder, tokenizer, embeds=True)
    alone = [encoder(**batch(tokenizer, [text])).last_hidden_state.mean(1) for text in MEANT]
    together = reader.forward(reader.encode([(text,) for text in MEANT]))
    torch.testing.assert_close(together, torch.cat(alone))


def test_a_sentence_transformer_encodes_under_control(encoder, tokenizer, reviews, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    encoder.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = library.SentenceTransformer(str(tmp_path), device="cpu")
    sh.save(sh.heal(model, reviews[0], **FEW), tmp_path / "slips")
    healed = sh.load(tmp_path / "slips", model)
    vectors, plain = (each.encode(WRITTEN, convert_to_tensor=True) for each in (healed, model))
    torch.testing.assert_close(vectors, model.encode(MEANT, convert_to_tensor=True))
    assert vectors[CLEAN_ROWS].equal(plain[CLEAN_ROWS])
    with pytest.raises(sh.InputError, match="default method alone"):
        sh.heal(model, reviews[0], threat="edits")
