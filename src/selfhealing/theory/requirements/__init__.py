"""The claims of the tutorial on learning under requirements."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_claims() -> Iterator[Ref]:
    for name, target, summary in (
        ("weak-duality", "finite:WeakDuality", "The dual never exceeds the constrained optimum"),
        ("strong-duality", "convex:StrongDuality", "Convex problems have no duality gap"),
        ("multiplier-sensitivity", "convex:Sensitivity", "A multiplier is the price of its level"),
        ("resilient-equilibrium", "convex:Equilibrium", "Relaxing stops where it stops paying"),
        ("empirical-constraints", "finite:Empirical", "Sampled constraints can lose the optimum"),
        ("constraint-samples", "samples:SampleRate", "Constraints generalise at the rate 1/√N"),
        ("near-optimality", "dual_learning:NearOptimal", "The empirical dual is near the optimum"),
        ("near-feasibility", "dual_learning:NearFeasible", "One of its models is nearly feasible"),
        ("soft-objectives", "risks:Ordering", "Soft objectives run from the mean to the maximum"),
        ("cvar-variational", "risks:Variational", "CVaR is a minimum over a threshold"),
    ):
        yield Ref(name, f"{__name__}.{target}", summary)
