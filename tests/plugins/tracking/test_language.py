"""`heal` with a reference, on language models."""

import pytest
import torch
import transformers

import selfhealing as sh
from selfhealing._internal.torch.state import seeded
from tests.language_models import BERT, VOCABULARY

NOISE = {"name": "weight-noise", "std": 1.0}


@pytest.fixture(scope="module")
def ids():
    """Runs of tokens that count upwards, from random starts."""
    with seeded(0):
        return 4 + (torch.randint(40, (200, 1)) + torch.arange(16)) % 40


@pytest.fixture(scope="module")
def decoder(ids):
    sizes = {**BERT, "intermediate_size": 32, "vocab_size": len(VOCABULARY), "pad_token_id": 0}
    with seeded(0):
        config = transformers.AutoConfig.for_model("llama", tie_word_embeddings=True, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config)
        optimiser = torch.optim.Adam(model.parameters(), 0.01)
        for rows in torch.randint(200, (60, 16)):
            optimiser.zero_grad()
            model(ids[rows], labels=ids[rows]).loss.backward()
            optimiser.step()
    return model.eval()


@pytest.fixture(scope="module")
def healed(decoder, ids):
    return sh.heal(sh.with_fault(decoder, NOISE), {"input_ids": ids[:160]}, reference=decoder)


@torch.no_grad()
def test_most_of_the_rise_in_log_perplexity_is_removed(healed, decoder, ids):
    healthy, faulty, ours = (
        float(model(ids[160:], labels=ids[160:]).loss) for model in (decoder, healed.model, healed)
    )
    assert faulty > healthy + 0.1
    assert ours - healthy < 0.5 * (faulty - healthy)


@torch.no_grad()
def test_generation_with_the_cache_and_padding_is_that_of_whole_passes(healed, ids):
    prompts, mask = ids[:2, :4].clone(), torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]])
    options = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": None}
    generated = healed.generate(
        prompts * mask,
        attention_mask=mask,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    for row, start in enumerate((0, 2)):
        whole = healed(generated.sequences[row : row + 1, start:]).logits[0, -6:-1]
        cached = torch.stack(generated.logits)[:, row]
        torch.testing.assert_close(cached, whole, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(whole, healed.model(generated.sequences[1:, 2:]).logits[0, -6:-1])


def test_a_decoder_takes_texts_and_saves(decoder, ids, tokenizer, tmp_path):
    texts = [" ".join(VOCABULARY[token] for token in row if token < 30) for row in ids.tolist()]
    faulty = sh.with_fault(decoder, NOISE)
    healed = sh.heal(faulty, texts, reference=decoder, tokenizer=tokenizer)
    assert healed.summary()["trained"]
    sh.save(healed, path := tmp_path / "controller.safetensors")
    assert sh.load(path, faulty)(ids[:2]).logits.equal(healed(ids[:2]).logits)
    with pytest.raises(sh.InputError, match="give the texts without labels"):
        sh.heal(faulty, (texts, [0] * 200), reference=decoder, tokenizer=tokenizer)


def test_a_text_classifier_is_healed_whatever_the_padding(trained, tokenizer, reviews):
    faulty = sh.with_fault(trained, {**NOISE, "std": 1.5, "keep": ["pre_classifier", "classifier"]})
    healed = sh.heal(faulty, reviews[0][:200], reference=trained, tokenizer=tokenizer)
    batch = tokenizer(reviews[0][200:], padding=True, return_tensors="pt")
    healthy, before, after = (model(**batch).logits for model in (trained, faulty, healed))
    assert (after - healthy).norm() < 0.7 * (before - healthy).norm()
    alone = healed(**tokenizer(reviews[0][200:201], return_tensors="pt")).logits
    torch.testing.assert_close(alone, after[:1], atol=1e-4, rtol=1e-4)
