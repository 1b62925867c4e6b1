import selfhealing as sh


def test_the_healed_model_detects_slips_and_describes_its_words_alone(trained, tokenizer, reviews):
    healed = sh.heal(trained, reviews[0], tokenizer=tokenizer, max_drop=0.1)
    texts = ["the film was quite great", "teh flim was qiute graet"]
    tokens = tokenizer(texts, padding=True, return_tensors="pt")
    clean, slipped = healed.detect(texts)
    assert slipped < 0.05 < clean
    output, p_values = healed.with_p_values(**tokens)
    assert p_values.equal(healed.detect(texts))
    assert output.logits.equal(healed(**tokens).logits)
    assert len(healed.describe()) == 1
    data = reviews[0][:8], reviews[1][:8]
    assert "under corruption" in str(sh.evaluate(healed, data, threat="slips", tokenizer=tokenizer))
