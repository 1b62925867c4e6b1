import copy

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader

import selfhealing as sh
from selfhealing.api.cost import Allowance
from selfhealing.api.reader import Reader

TUCKER = {"name": "tucker", "rank": 9}
PID = {"name": "pid", "ki": 0.5, "c": 0.1}


def logits(model, tokenizer, texts, **padding):
    return model(**tokenizer(texts, padding=True, return_tensors="pt", **padding)).logits


@pytest.mark.parametrize("kind", ["distilbert", "bert", "roberta", "gpt2", "opt"])
@pytest.mark.parametrize("controller", [PID, {"name": "pmp", "iterations": 2}])
def test_blocks_are_found_and_padding_changes_nothing(
    kind, controller, tiny, tokenizer, reviews, tmp_path
):
    model = tiny(kind).double()
    healed = sh.heal(
        model, reviews[0], tokenizer=tokenizer, embedding=TUCKER, controller=controller
    )
    assert [site.name[-2:] for site in healed.sites[-2:]] == [".0", ".1"]
    assert len(healed.sites) == 3 - (kind == "opt")
    assert healed.sites[0].causal == (kind in ("gpt2", "opt"))
    texts = ["great", " ".join(reviews[0][:6]), reviews[0][7]]  # one is longer than any fitted
    together = logits(healed, tokenizer, texts)
    torch.testing.assert_close(together, torch.cat([logits(healed, tokenizer, [t]) for t in texts]))
    assert not torch.allclose(together, logits(model, tokenizer, texts))
    sh.save(healed, tmp_path / "pid")
    torch.testing.assert_close(logits(sh.load(tmp_path / "pid", model), tokenizer, texts), together)
    with pytest.raises(sh.InputError, match="different model"):
        sh.load(tmp_path / "pid", tiny(kind).double())


def test_fitting_sees_the_real_tokens_of_correct_texts_only(trained, tokenizer, reviews):
    texts, labels, trained = reviews[0][:60], reviews[1][:60], copy.deepcopy(trained)
    labels[:10] = [1 - label for label in labels[:10]]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    real = batch["attention_mask"][10:].bool()
    states = trained(**batch, output_hidden_states=True).hidden_states[1][10:][real]
    leading = torch.linalg.svd((states - states.mean(0)).double()).Vh[:3].float()
    rows = [{**{k: v[n] for k, v in batch.items()}, "labels": labels[n]} for n in range(60)]
    for data in ((texts, labels), (batch, labels), DataLoader(rows, batch_size=16)):
        healed = sh.heal(
            trained, data, tokenizer=tokenizer, embedding={"name": "tucker", "rank": 3}
        )
        basis = healed.law.projections[1].basis
        torch.testing.assert_close(basis @ basis.T, leading.T @ leading, atol=1e-3, rtol=0)


def test_the_token_mode_ignores_padding_and_lets_later_tokens_pass(
    tiny, tokenizer, reviews, tmp_path
):
    embedding = {"name": "tucker", "rank": (3, 16), "modes": "all"}
    model, texts = tiny("bert").double(), [" ".join(reviews[0][:6]), "superb plot"]
    healed = sh.heal(model, reviews[0], tokenizer=tokenizer, embedding=embedding)
    alone = torch.cat([logits(healed, tokenizer, [text]) for text in texts])
    sh.save(healed, tmp_path / "tokens")
    torch.testing.assert_close(logits(sh.load(tmp_path / "tokens", model), tokenizer, texts), alone)
    batch = dict(tokenizer(texts[:1], return_tensors="pt"))
    moved = (healed.states(batch)[0] - healed.states(batch, controlled=False)[0]).norm(dim=2)[0]
    assert (moved > 1e-9).tolist() == [True] * 11 + [False] * (len(moved) - 11)
    with pytest.raises(sh.InputError, match="a decoder must not see"):
        sh.heal(tiny("gpt2"), reviews[0], tokenizer=tokenizer, embedding=embedding)


def test_a_decoder_stays_causal(tiny, tokenizer, reviews):
    healed = sh.heal(
        tiny("gpt2"), reviews[0], tokenizer=tokenizer, embedding=TUCKER, controller=PID
    )
    first, second = (
        healed.states(dict(tokenizer([f"the film was {end}"], return_tensors="pt")))[-1]
        for end in ("great", "awful")
    )
    assert first[:, :4].equal(second[:, :4])
    assert not first[:, 4].equal(second[:, 4])


def test_the_healed_model_runs_in_a_pipeline(saved, reviews):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(saved)
    healed = sh.heal(model, reviews, embedding={"name": "tucker", "rank": 2})
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved)
    (found,) = transformers.pipeline("text-classification", healed, tokenizer=tokenizer)("great")
    expected, plain = (
        logits(m, tokenizer, ["great"]).softmax(1).max().item() for m in (healed, model)
    )
    assert found["score"] == pytest.approx(expected, abs=1e-6) != plain


def test_an_adapter_gives_what_its_merged_weights_do_on_pairs(trained, tokenizer, reviews):
    settings = LoraConfig(target_modules=["q_lin"], task_type="SEQ_CLS", init_lora_weights=False)
    adapted = get_peft_model(copy.deepcopy(trained), settings).double()
    pairs = list(zip(reviews[0], reviews[0][::-1], strict=True))
    readers = (
        Reader(sh.heal(model, pairs, tokenizer=tokenizer, embedding=TUCKER), tokenizer)
        for model in (adapted, copy.deepcopy(adapted).merge_and_unload())
    )
    torch.testing.assert_close(*(reader.scores(reader.encode(pairs[:9])) for reader in readers))


def test_open_ranks_keep_accuracy_and_tuning_keeps_to_max_drop(trained, tokenizer, reviews):
    with pytest.warns(UserWarning, match="too few samples"):
        assert (
            sh.heal(trained, reviews, tokenizer=tokenizer, method="subspace").recipe.tuning["share"]
            == 1
        )
    healed = sh.heal(trained, reviews, tokenizer=tokenizer, method="subspace", max_drop=0.15)
    assert (healed.summary()["share"], healed.summary()["drop"]) == (0.99, 0)
    tuned = sh.heal(trained, reviews, tokenizer=tokenizer, tune={"samples": 30})
    assert tuned.recipe.tuning["drop"] <= 0.02
    assert tuned.recipe.controller["name"] == "pid"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"controller": "lqr"}, "use pid"),
        ({"embedding": "autoencoder"}, "texts take the pca or tucker"),
        ({"sites": ["distilbert.transformer.layer.9"]}, "did you mean"),
        ({"sites": ["classifier"]}, "one state per token"),
        ({"threat": {"eps": 0.1}}, "an attack, such as 'edits', not a norm"),
        ({"controller": "pid", "minutes": 1}, "minutes doesn't apply .*give a threat"),
        ({"threat": "edits", "tune": True}, "tune doesn't apply .*give no threat"),
        ({"threat": "edits", "data": (["a", "b"], [0, 1])}, "too few texts"),
        ({"tokenizer": None}, "give tokenizer="),
        ({"data": (["a", None], [0, 1])}, "text 1 is None"),
        ({"data": (["a", "b"], ["good", "bad"])}, "'bad' is none of the model's"),
        ({"data": (["a", "b"], [0, 2])}, "labels run from 0 to 2"),
    ],
)
def test_bad_input_is_refused(trained, tokenizer, reviews, change, cause):
    with pytest.raises(sh.InputError, match=cause):
        sh.heal(trained, **{"data": reviews, "tokenizer": tokenizer, **change})


def test_a_controller_that_keeps_every_dimension_says_so(trained, tokenizer, reviews, monkeypatch):
    monkeypatch.setattr(Allowance, "accepts", lambda *_: False)
    with pytest.warns(UserWarning, match="every dimension is kept.*does nothing"):
        healed = sh.heal(trained, reviews, tokenizer=tokenizer, method="subspace", max_drop=0.15)
    batch = tokenizer(reviews[0][:8], padding=True, return_tensors="pt")
    torch.testing.assert_close(healed(**batch).logits, trained(**batch).logits)


@pytest.mark.parametrize("kind", ["distilbert", "roberta", "gpt2", "opt", "bart"])
def test_the_authors_preset_starts_at_the_word_embeddings(kind, tiny, tokenizer, reviews, tmp_path):
    model = tiny(kind)
    healed = sh.heal(model, reviews[0][:40], tokenizer=tokenizer, preset="author-pid")
    assert model.get_submodule(healed.sites[0].name).weight is model.get_input_embeddings().weight
    assert [site.name[-2:] for site in healed.sites[1:]] == [".0", ".1"]
    sh.save(healed, tmp_path / "pid")
    both = (
        logits(m, tokenizer, reviews[0][:3]) for m in (healed, sh.load(tmp_path / "pid", model))
    )
    torch.testing.assert_close(*both)


@pytest.mark.parametrize(("depth", "early"), [(6, 4), (12, 2)])
def test_only_the_early_blocks_are_controlled(depth, early, tiny, tokenizer, reviews):
    config = tiny("roberta").config
    config.num_hidden_layers = depth
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    healed = sh.heal(model, reviews[0][:20], tokenizer=tokenizer, preset="author-pid")
    blocks = [f"roberta.encoder.layer.{number}" for number in range(early)]
    assert [site.name for site in healed.sites[1:]] == blocks
