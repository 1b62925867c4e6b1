"""Attacks reach every script, every kind of model, and any function from strings to scores."""

import copy
from difflib import get_close_matches

import pytest
import torch
import transformers

import selfhealing as sh
from selfhealing._internal.language.prompt import Prompt
from selfhealing._internal.registry.lookup import build
from selfhealing.api.reader import Reader, TextTarget
from selfhealing.api.words import within_share


def keyword(word):
    return lambda texts: [[0.5, float(word in text)] for text in texts]


@pytest.mark.parametrize(
    ("filler", "word"), [("这部电影的故事", "好"), ("ภาพยนตร์เรื่องนี้", "ด"), ("abcdefg", "xyz")]
)
def test_a_long_run_without_spaces_is_attacked(filler, word):
    texts = [filler * count + word + filler * (7 - count) for count in (1, 4, 6)]
    result = sh.evaluate(keyword(word), (texts, [1] * 3), attacks=["single-slip"])
    assert (result.clean.value, result.robust.value) == (1, 0)
    assert sh.evaluate(keyword(word), (texts, [1] * 3), effort="thorough").robust.value == 0


def test_each_character_counts_against_the_limit():
    assert within_share(["这部电影的故事真的很好"], ["这部电影故事真的很"], 0.2)
    assert not within_share(["这部电影的故事真的很好"], ["这部电故事真的很"], 0.2)


def test_texts_that_no_attack_could_touch_are_counted_and_named():
    result = sh.evaluate(keyword("1"), (["1 234", "a 1 word", "?! 1"], [1] * 3), threat="edits")
    assert result.samples["untouched"].tolist() == [True, False, True]
    (finding,) = (each for each in result.diagnostics if each.code == "untouched-texts")
    assert "2 of the 3 texts, such as '1 234', '?! 1'" in finding.message
    assert not result.trusted


@pytest.mark.parametrize("kind", ["bart", "t5", "xlnet"])
def test_models_give_what_they_do_on_one_text_at_a_time(kind, tiny, tokenizer, reviews, tmp_path):
    model, texts, own = tiny(kind), reviews[0][:12], copy.deepcopy(tokenizer)
    own.padding_side = "left" if kind == "xlnet" else "right"
    alone = torch.cat([model(**own([text], return_tensors="pt")).logits for text in texts])
    reader = Reader(model, own)
    rows = reader.encode([(text,) for text in texts])
    torch.testing.assert_close(reader.scores(rows), alone, atol=1e-4, rtol=0)
    torch.testing.assert_close(reader.forward(rows), alone, atol=1e-4, rtol=0)
    healed = sh.heal(model, texts, tokenizer=own, embedding={"name": "tucker", "rank": 12})
    sh.save(healed, tmp_path / "pid")
    healed, labels = sh.load(tmp_path / "pid", model), alone.argmax(1)
    result = sh.evaluate(healed, (texts, labels), tokenizer=own, effort="quick")
    assert result.baseline.clean.value == 1
    assert result.baseline.adversarial != texts
    pairs = [(text,) for text in texts]
    together = dict(TextTarget(reader).gradients(pairs, labels))
    ((_, slope),) = TextTarget(reader).gradients(pairs[:1], labels[:1])
    assert slope.norm() > 0
    torch.testing.assert_close(together[0], slope, atol=1e-4, rtol=1e-3)


def test_a_function_and_a_pipeline_are_attacked_like_their_model(trained, tokenizer, reviews):
    data = reviews[0][:8], [("negative", "Positive.")[label] for label in reviews[1][:8]]
    pipeline = transformers.pipeline("text-classification", trained, tokenizer=tokenizer)
    result = sh.evaluate(pipeline, data, effort="quick")
    answers = [each["label"] == "positive" for each in pipeline(result.adversarial)]
    assert result.clean.value == 1
    assert result.samples["robust"].tolist() == [
        answer == label for answer, label in zip(answers, reviews[1], strict=False)
    ]
    assert result.robust.value <= 0.5
    with pytest.raises(sh.InputError, match="must take a list and return"):
        sh.evaluate(lambda _texts: 0.5, (data[0], reviews[1][:8]))


def test_behind_a_spell_checker_the_attack_finds_the_slip_that_is_another_word():
    words = ["the", "story", "was", "really", "great", "greet", "and", "we", "them"]

    def checked(texts):
        mended = [[get_close_matches(w, words, 1, 0)[0] for w in text.split()] for text in texts]
        return [{"bad": 0.5, "good": float("great" in each)} for each in mended]

    texts = ["the story was really great", "we greet them"]
    result = sh.evaluate(checked, (texts, ["good", "bad"]), effort="quick")
    assert result.robust.value == 0


@pytest.fixture(scope="module")
def causal(tiny, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("causal")
    config = tiny("gpt2").config
    config.initializer_range = 0.5
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return {"name": "huggingface-text", "id": str(folder), "labels": ["awful", "great"]}


def test_a_causal_model_classifies_by_its_label_words(causal, tokenizer, reviews):
    reader = build("model", {**causal, "template": "story {text} it was"}).reader((), False)
    network, texts = transformers.AutoModelForCausalLM.from_pretrained(causal["id"]), reviews[0][:9]
    words = tokenizer.convert_tokens_to_ids(causal["labels"])
    prompts = (tokenizer(f"story {text} it was", return_tensors="pt") for text in texts)
    known = torch.stack([network(each.input_ids[:, :-1]).logits[0, -1, words] for each in prompts])
    found = reader.scores(reader.encode([(text,) for text in texts]))
    torch.testing.assert_close(found, known, atol=1e-4, rtol=0)
    healed = sh.heal(reader.model, texts, embedding={"name": "tucker", "rank": 15})
    result = sh.evaluate(healed, (texts, known.argmax(1)), effort="quick")
    assert result.baseline.clean.value == 1 > result.baseline.robust.value
    assert [len(each.split()) for each in result.adversarial] == [len(t.split()) for t in texts]
    with pytest.raises(sh.InputError, match="no token of its own"):
        build("model", {**causal, "template": "{text}", "labels": ["ab", "ac"]}).reader((), False)


def test_a_text_stays_text_inside_a_template_that_stays_whole(tokenizer):
    prompt = Prompt(tokenizer, "film {hypothesis} plot {premise} was")
    ids, _ = prompt.filled(("[PAD] {premise}", "great " * 99), 40)
    tokens = tokenizer.convert_ids_to_tokens(ids)
    assert tokens[:3] == ["[CLS]", "film", "great"]
    assert tokens[-2:] == ["was", "[SEP]"]
    assert len(ids) <= 40
    assert "plot" in tokens
    assert "[PAD]" not in tokens
    with pytest.raises(sh.InputError, match=r"holds \{text\} once"):
        Prompt(tokenizer, "{text.__class__}")
