import pytest

from selfhealing import InputError
from selfhealing.harness.inputs.labels import _imagenet, output_columns

IMAGENET = output_columns(["n01440764"], None, 1000, training=False)[1]


@pytest.mark.parametrize("names", [IMAGENET, None, [f"LABEL_{n}" for n in range(1000)]])
def test_wordnet_ids_match_imagenets_class_names(names):
    classes = ["n02012849", "n03126707", "N02389026-sorrel"]
    assert output_columns(classes, names, 1000, training=False)[0] == [134, 517, 339]


@pytest.mark.parametrize(
    ("name", "candidates"),
    [("crane", r"134, n02012849.* or .*517, n03126707"), ("cardigan", r"264.* or .*474")],
)
def test_an_ambiguous_name_is_refused_with_its_candidates(name, candidates):
    with pytest.raises(InputError, match=candidates):
        output_columns([name, "sorrel"], IMAGENET, 1000, training=False)


def test_names_synonyms_ids_and_numbers_may_be_mixed():
    classes = ["Tinca_tinca", "great white shark", "n02963159", "134"]
    assert output_columns(classes, IMAGENET, 1000, training=False)[0] == [0, 2, 474, 134]
    with pytest.raises(InputError, match="name the same output"):
        output_columns(["tench", "n01440764"], IMAGENET, 1000, training=False)


def test_some_classes_of_a_model_without_names_are_never_guessed():
    with pytest.raises(InputError, match="10 outputs without names"):
        output_columns(["cat", "dog"], None, 10, training=False)
    assert output_columns(["3", "5"], None, 10, training=False)[0] == [3, 5]
    assert output_columns(["cat", "dog"], None, 2, training=False) == ([0, 1], ("cat", "dog"))


def test_a_head_that_starts_with_background_is_matched_by_name():
    ids, names = list(_imagenet()), ["background", *_imagenet().values()]
    for classes in ([ids[0], ids[999]], ["0", "999"], ["tench", "toilet tissue"]):
        assert output_columns(classes, names, 1001, training=False)[0] == [1, 1000]
    assert output_columns([ids[0], ids[7]], None, 1001, training=False)[0] == [1, 8]
