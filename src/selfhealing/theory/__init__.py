"""Numerical checks of the papers' claims."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl

_CLAIMS = [
    (
        "linear-error",
        "linear:LinearError",
        "Greedy control shrinks off-subspace error by α at each layer",
    ),
    ("margin-ratio", "margin:MarginRatio", "Projection widens a random linear classifier's margin"),
    ("riccati-lambda", "riccati:RiccatiLambda", "One scalar recursion gives the optimal gains"),
    (
        "riccati-error",
        "riccati:RiccatiError",
        "The error under optimal control of orthogonal layers",
    ),
    (
        "riccati-equation",
        "optimal:RiccatiEquation",
        "The Riccati equation solves the linear problem",
    ),
    (
        "optimal-vs-greedy",
        "optimal:OptimalAgainstGreedy",
        "Optimal control is no worse than greedy",
    ),
    (
        "nonlinear-error",
        "nonlinear:NonlinearError",
        "The error with smooth layers and curved manifolds",
    ),
    ("pontryagin", "pontryagin:MaximumPrinciple", "Optimal controls meet Pontryagin's conditions"),
    ("continuous-pontryagin", "continuous:ContinuousMaximum", "The same, in continuous time"),
    ("dynamic-programming", "continuous:DynamicProgramming", "The value function splits in time"),
    ("hjb", "continuous:HamiltonJacobiBellman", "The value function solves the HJB equation"),
    ("euler-error", "euler:Euler", "The forward Euler method has first-order error"),
    ("running-loss", "loss:RunningLoss", "The greedy control minimises the running loss"),
    ("projection", "loss:Projection", "Embeddings return the nearest point"),
    ("pid-loss", "pid:PIDLoss", "How past states enter the PID loss"),
    ("greedy-gain", "lemmas:GreedyGain", "Greedy control blends a state with its projection"),
    ("pullback-range", "pullback:PullbackRange", "A pulled-back projection keeps its range"),
    ("greedy-factors", "lemmas:GreedyFactors", "The greedy loop factors into layers and controls"),
    ("greedy-product", "lemmas:GreedyProduct", "The greedy controls' product is a geometric sum"),
    ("pullback-distance", "pullback:PullbackDistance", "How oblique a pulled-back projection is"),
    ("tangent-space", "tangent:TangentSpace", "A tangent space is the kernel of the derivative"),
    ("tangent-control", "tangent:TangentControl", "Control on a manifold is nearly linear"),
    ("linearisation-step", "nonlinear:LinearisationStep", "One layer's linearisation error"),
    ("linearisation-error", "nonlinear:LinearisationError", "The linearisation error is O(ε²)"),
    ("riccati-gain", "lemmas:RiccatiGain", "Optimal control blends a state with its projection"),
    ("pullback-orthogonal", "pullback:PullbackOrthogonal", "Orthogonal layers pull back to P₀"),
    (
        "riccati-factors",
        "lemmas:RiccatiFactors",
        "The optimal loop factors into layers and controls",
    ),
    ("riccati-product", "lemmas:RiccatiProduct", "The optimal controls' product is one blend"),
]


@hookimpl
def register_claims() -> Iterator[Ref]:
    for name, target, summary in _CLAIMS:
        yield Ref(name, f"{__name__}.control.{target}", summary)
