"""Attacks, which propose inputs, and corruptions, which ignore the model."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, extra, hookimpl

_THROUGH_TEXTATTACK = (
    ("a2t", "recipes:A2T", "the A2T recipe"),
    ("pso", "recipes:PSO", "the particle swarm recipe"),
    ("textbugger", "recipes:TextBugger", "the TextBugger recipe"),
    ("textfooler", "recipes:TextFooler", "the TextFooler recipe"),
    ("deepwordbug", "recipes:DeepWordBug", "the DeepWordBug recipe"),
    ("pwws", "recipes:PWWS", "the PWWS recipe"),
    ("textattack", "recipes:AnyRecipe", "any TextAttack recipe, by name"),
    ("char-swaps", "variants:CharSwaps", "greedy changes of single characters"),
    ("wordnet-saliency", "variants:WordNetSaliency", "synonyms, by weighted saliency"),
    ("wordnet-minilm", "variants:WordNetMiniLM", "synonyms that keep the sentence's encoding"),
    ("mlm-gradient", "variants:MLMGradient", "a masked language model's words, by gradient"),
)


@hookimpl
def register_attacks() -> Iterator[Ref]:
    yield Ref("cascade", f"{__name__}.cascade:Cascade", "The default: effort goes to near misses")
    yield Ref("sparse", f"{__name__}.sparse:SparseSearch", "The default under L0 and patches")
    yield Ref("categories", f"{__name__}.categories:Categories", "The default for categories")
    yield Ref("sweep", f"{__name__}.sweep:Sweep", "Each value alone, across its whole range")
    yield Ref("pgd", f"{__name__}.pgd:PGD", "Projected gradient ascent on cross-entropy")
    yield Ref("apgd", f"{__name__}.apgd:APGD", "Auto-PGD: cross-entropy, then targeted margins")
    yield Ref("fmn", f"{__name__}.fmn:FMN", "The smallest perturbation that fools the model")
    yield Ref("square", f"{__name__}.square:Square", "Random search on scores alone")
    yield Ref(
        "autoattack",
        f"{__name__}.autoattack:AutoAttack",
        "Croce and Hein's ensemble, from pyautoattack",
        needs=("pyautoattack",),
        install=extra("autoattack"),
        heavy=True,
    )
    for name, target, example in (
        ("foolbox", "Foolbox", "LinfPGD"),
        ("torchattacks", "TorchAttacks", "PGD"),
    ):
        target, summary = f"{__name__}.foreign:{target}", f"Any attack of {name}"
        yield Ref(name, target, summary, (name,), f"pip install {name}", {"attack": example})
    yield Ref("edits", f"{__name__}.text.edits:Edits", "Texts: typing slips and word forms")
    yield Ref("single-slip", f"{__name__}.text.single:SingleSlip", "Texts: every single slip")
    yield Ref(
        "synonyms",
        f"{__name__}.text.wordnet:SynonymSwaps",
        "Texts: WordNet's synonyms",
        needs=("lemminflect",),
        install=extra("text"),
        heavy=True,
    )
    for name, target, summary in _THROUGH_TEXTATTACK:
        yield Ref(
            name,
            f"{__name__}.text.{target}",
            f"Texts: {summary}",
            needs=("textattack",),
            install=extra("textattack"),
            heavy=True,
        )


@hookimpl
def register_corruptions() -> Iterator[Ref]:
    yield Ref("gaussian-noise", f"{__name__}.corruptions:GaussianNoise", "Noise on every value")
    yield Ref("blur", f"{__name__}.corruptions:Blur", "A Gaussian blur")
