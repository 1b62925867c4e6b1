"""Controllers: rules that map states to controls.

Each minimises, in its own way, the running loss ½‖Q(x + u)‖² + (c/2)‖u‖², where Qx is the part of
a state that lies off its embedding.
"""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_controllers() -> Iterator[Ref]:
    yield Ref("greedy", f"{__name__}.gains:Greedy", "Each site on its own: gain 1/(1+c)")
    yield Ref("riccati", f"{__name__}.gains:Riccati", "Optimal gains for orthogonal layers")
    yield Ref("lqr", f"{__name__}.lqr:LQR", "Optimal feedback on the linearised network")
    yield Ref("pid", f"{__name__}.pid:PID", "The state, its running sum and its change")
    yield Ref("pmp", f"{__name__}.pmp:PMP", "Pontryagin's principle, solved for each input")
    yield Ref("learned", f"{__name__}.gains:Learned", "Gains fitted against a threat")
