"""The claims of chapter 5, on long-term fairness."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_claims() -> Iterator[Ref]:
    for name, target, summary in (
        ("chi-square-dual", "dual:ChiSquareDual", "The dual gives the χ² worst-case loss"),
        ("fair-stability", "stability:Stability", "When full participation is stable"),
        ("value-difference", "values:ValueDifference", "How two systems' values differ"),
        ("value-bound", "values:ValueBound", "A surrogate's error bounds its value's error"),
        ("visit-distance", "visits:VisitDistance", "Similar systems visit similar states"),
        ("visit-kl", "visits:VisitDivergence", "Similar policies visit similar states"),
        ("reference-bound", "values:ReferenceBound", "The value bound from an older policy"),
        ("monotone-improvement", "improvement:Improvement", "How far an update can lower value"),
    ):
        yield Ref(name, f"{__name__}.{target}", summary)
