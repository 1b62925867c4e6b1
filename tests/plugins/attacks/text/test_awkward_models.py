"""Attacks on texts against every single edit, and models whose task or tokens must be read."""

import copy
import random

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import selfhealing as sh

LETTERS = "abcdefghijklmnopqrstuvwxyz"


def single_slips(text, deletions_only):
    """Written apart from the attack: a slip spares the first letter, and leaves two."""
    words = text.split()
    for place, word in enumerate(words):
        cuts = [(word[:at], word[at:]) for at in range(1, len(word) + 1)]
        slips = [a + b[1:] for a, b in cuts if b and len(word) > 2]
        if not deletions_only:
            slips += [a + b[1] + b[0] + b[2:] for a, b in cuts if b[1:]]
            slips += [a + c + b[skip:] for a, b in cuts for c in LETTERS for skip in (0, 1)]
        yield from (" ".join([*words[:place], each, *words[place + 1 :]]) for each in slips)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**16), st.booleans())
def test_no_text_survives_that_a_single_slip_in_the_budget_breaks(seed, deletions_only):
    draw = random.Random(seed)
    words = ["".join(draw.choices("abcde", k=draw.randint(3, 4))) for _ in range(8)]
    texts = [" ".join(draw.choices(words, k=draw.randint(2, 7))) for _ in range(5)]
    near = [draw.choice([*single_slips(word, deletions_only)]) for word in words]
    weights = {word: draw.gauss(0, 1) for word in words} | {w: draw.gauss(0, 3) for w in near}

    def model(batch):
        return [
            [0, float(sum(weights.get(w, 0) for w in text.split()) > 0.1) - 0.5] for text in batch
        ]

    labels = [int(score > 0) for _, score in model(texts)]
    slips = [set(single_slips(text, deletions_only)) for text in texts]
    expected = [
        all((score > 0) == label for _, score in model(own))
        for own, label in zip(slips, labels, strict=True)
    ]
    attack = {"name": "edits", "queries": max(map(len, slips))}
    robust = sh.evaluate(model, (texts, labels), threat=attack).samples["robust"]
    assert not any(ours and not theirs for ours, theirs in zip(robust, expected, strict=True))


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize(
    ("fillers", "word", "gap"),
    [(["afternoon", "weather", "together"], "good", " "), ("这部电影的故事", "好", "")],
)
def test_the_word_that_decides_a_long_text_is_found(fillers, word, gap, repeats):
    texts = []
    for _ in range(6):
        parts = random.choices(fillers, k=600)
        for _ in range(repeats):
            parts.insert(random.randrange(600), word)
        texts.append(gap.join(parts))
    passes = []

    def model(batch):
        passes.append(len(batch))
        return [[0.5, float(word in (text.split() if gap else text))] for text in batch]

    result = sh.evaluate(model, (texts, [1] * 6), threat="edits", batch_size=5)
    assert (result.clean.value, result.robust.value, max(passes)) == (1, 0, 5)


def test_options_for_tensors_are_refused_on_texts(trained, tokenizer):
    with pytest.raises(sh.InputError, match="bounds doesn't apply to texts"):
        sh.evaluate(trained, (["great"], [1]), tokenizer=tokenizer, bounds=(0, 255))


def test_a_multi_label_model_is_judged_label_by_label(trained, tokenizer, reviews):
    from sklearn.metrics import average_precision_score

    model, texts = copy.deepcopy(trained), reviews[0][:8]
    model.config.problem_type = "multi_label_classification"
    one = torch.eye(2)[reviews[1][:8]].long()
    several = one | torch.tensor([[1, 1], [0, 0]] * 4)
    for given_labels, labels in ((reviews[1][:8], one), (one, one), (several, several)):
        result = sh.evaluate(model, (texts, given_labels), tokenizer=tokenizer, effort="quick")
        scores = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.detach()
        assert result.measure == "mean average precision"
        assert result.clean.value == pytest.approx(average_precision_score(labels, scores))
        assert result.adversarial != texts


def test_an_encoder_without_a_head_is_refused(trained, tokenizer, reviews):
    with pytest.raises(sh.InputError, match="classification head"):
        sh.evaluate(trained.base_model, (reviews[0][:4], reviews[1][:4]), tokenizer=tokenizer)


@pytest.fixture(scope="module")
def byte_level():
    words = Tokenizer(models.BPE())
    words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), special_tokens=["<end>"]
    )
    words.train_from_iterator(["yes yes bad", "bad film", "film"], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")


def assert_scores_follow(folder, tokenizer, prompt, gap="", **options):
    """The scores are the logits of the tokens that come next when the answer is written out."""
    labels = options.setdefault("labels", ["bad", "yes"])
    rows = [tokenizer(prompt + gap + word)["input_ids"] for word in labels]
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = network(torch.tensor([rows[0][:-1]])).logits[0, -1, [row[-1] for row in rows]]
    model = sh.pretrained(folder, **options)
    ids = torch.tensor([model.prompt.filled(["film"], 99)[0]])
    torch.testing.assert_close(model(ids).logits[0], expected)


def saved_causal(folder, tokenizer, config=None):
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    config = config or transformers.GPT2Config(vocab_size=len(tokenizer), **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("end", "gap"),
    [(' "', ""), (" (", ""), ("=", ""), ("\n", ""), (": ", ""), (":", " "), ("", " ")],
)
@pytest.mark.parametrize("labels", [["bad", "yes"], ["0", "1"]])
def test_a_label_word_is_tokenized_with_its_prompt(byte_level, tmp_path, end, gap, labels):
    folder = saved_causal(tmp_path, byte_level)
    assert_scores_follow(
        folder, byte_level, "film" + end, gap, template="{text}" + end, labels=labels
    )


def test_chat_is_scored_where_the_answer_starts(byte_level, saved, tmp_path):
    for folder, options in (
        (saved_causal(tmp_path, byte_level), {"template": "{text}"}),
        (saved, {}),
    ):
        with pytest.raises(sh.InputError, match="remove `chat`"):
            sh.pretrained(folder, chat=True, **options)
    thinking = copy.deepcopy(byte_level)
    thinking.chat_template = "{{ messages[0].content }}{{ '\\n<think>' }}"
    folder, prompt = saved_causal(tmp_path, thinking), "film\n<think>\n</think>\n\n"
    model = sh.pretrained(folder, chat=True, template="{text}", labels=["bad", "yes"])
    assert thinking.decode(model.prompt.filled(["film"], 99)[0]) == prompt


def test_a_causal_model_may_nest_its_text_model(byte_level, tmp_path):
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    small |= {"num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=small
        | {"vocab_size": len(byte_level), "num_key_value_heads": 1, "head_dim": 8},
        vision_config=small | {"image_size": 4, "patch_size": 2},
        mm_tokens_per_image=4,
    )
    folder = saved_causal(tmp_path, byte_level, config)
    assert_scores_follow(folder, byte_level, "film:", " ", template="{text}:")
    model = sh.pretrained(folder, template="{text}:", labels=["bad", "yes"])
    assert sh.evaluate(model, (["film", "yes"], [0, 1]), effort="quick").passes["backward"]
