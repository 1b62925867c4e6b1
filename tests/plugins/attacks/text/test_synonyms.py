"""The attack `synonyms`, on a WordNet of five senses."""

import tarfile
from pathlib import Path

import pytest
import torch

import selfhealing as sh
from selfhealing.plugins.attacks.text import wordnet

SENSES = {
    "noun": [["film", "story", "motion_picture"], ["actor", "Thespian"]],
    "verb": [["be", "plot"]],
    "adj": [["awful(a)", "great", "dreadful"]],
    "adv": [["quite", "rather"]],
}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "dict").mkdir()
    for part, senses in SENSES.items():
        lines = [f"0 00 n {len(s):02x} {' '.join(f'{w} 0' for w in s)} 000 | gloss" for s in senses]
        (folder / f"data.{part}").write_text("\n".join(["  1 The licence", *lines]))
    return folder


def test_swaps_are_single_words_of_the_base_form_and_spare_stop_words(folder):
    attack = wordnet.SynonymSwaps(wordnet=folder)
    assert attack.swaps("Films") == ["Film", "Story"]
    assert attack.swaps("great") == ["awful", "dreadful"]
    assert not attack.swaps("actor")
    assert not attack.swaps("was")


def test_one_swap_breaks_the_texts_that_brute_force_does(folder, trained, tokenizer, reviews):
    texts, labels = reviews[0][:30], reviews[1][:30]
    alike = [{"film", "story"}, {"awful", "great", "dreadful"}, {"be", "plot"}]
    alike += [{"charmed", "charming"}]

    def survives(text, label):
        words = text.split()
        changed = [
            " ".join([*words[:at], other, *words[at + 1 :]])
            for at, word in enumerate(words)
            for other in next((each for each in alike if word in each), {word})
        ]
        scores = trained(**tokenizer(changed, padding=True, return_tensors="pt")).logits
        return bool((scores.argmax(1) == torch.tensor(label)).all())

    attack = {"name": "synonyms", "wordnet": folder, "words": 0.01}
    result = sh.evaluate(trained, (texts, labels), tokenizer=tokenizer, attacks=[attack])
    assert result.samples["robust"].tolist() == list(map(survives, texts, labels))
    assert 0 < result.robust.value < 0.8


def test_the_publishers_archive_is_read_from_the_data_folder(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(wordnet, "_INSTALLED", tmp_path / "absent")
    monkeypatch.setenv("SELFHEALING_DATA", str(tmp_path))
    (tmp_path / "wordnet").mkdir()
    with tarfile.open(tmp_path / "wordnet/WNdb-3.0.tar.gz", "w:gz") as archive:
        archive.add(folder, "dict")
    assert wordnet.SynonymSwaps().swaps("quite") == ["rather"]


@pytest.mark.parametrize("content", [None, b"", b"00 x\n", b"\xff"])
def test_a_folder_that_is_no_wordnet_is_refused(content, folder):
    (folder / "data.adj").unlink()
    source = folder if content != b"" else folder / "data.noun"
    if content:
        (folder / "data.adj").write_bytes(content)
    with pytest.raises(sh.InputError, match="holds no WordNet"):
        wordnet.SynonymSwaps(wordnet=source).check()


@pytest.mark.skipif(not Path("/usr/share/wordnet").is_dir(), reason="needs WordNet")
def test_the_real_wordnet_gives_synonyms_and_no_opposite():
    found = wordnet.SynonymSwaps().swaps("happy")
    assert "glad" in found
    assert "unhappy" not in found


def test_the_votes_are_fitted_against_every_attack_of_the_threat(
    folder, trained, tokenizer, reviews
):
    """This WordNet lets "great" become "awful", so only a fit that ignores it trusts "great"."""

    def lead(threat):
        healed = sh.heal(trained, reviews, tokenizer=tokenizer, threat=threat, max_drop=0.05)
        great, superb = (
            float(healed.tally([tokenizer(word)["input_ids"]]).diff())
            for word in ("great", "superb")
        )
        return great / superb

    assert lead(["edits", {"name": "synonyms", "wordnet": folder}]) < 0.5 < lead("edits")
