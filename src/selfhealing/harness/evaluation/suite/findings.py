"""What the tallies of all shards say about the result, in words.

These codes only explain what happened:

- `zero-gradient`, `nan-gradient`, `misleading-gradient`: The model's own gradient can't be used.
- `masked-gradient`: A softened or substitute gradient broke samples that the model's own missed.
- `saturated-softmax`, `huge-logits`, `randomness`: The attacks adapted to that.
- `no-conversion`, `not-exact`: An ONNX file or a tree ensemble was attacked by its scores, and why.
- `view-failed`: One way to attack this model couldn't run. The sentence names it, with the error.

These make a result untrusted:

- `black-box-beats-white-box`: Attacks on scores alone broke samples that all gradients missed.
- `transfer-beats-direct`: The undefended model's examples broke samples that direct attack missed.
- `flat-scores`: The model gives only scores, and no input changed those of most survivors.
- `still-rising`: More steps of the exact gradient broke further samples.
- `still-breaking`: A kind of attack still broke samples in its thirtieth round.
- `softened-beats-chosen`: A softened gradient broke samples that your own `attacks` missed.
- `unbounded-survivors`: Samples survived a budget that covers every input.
- `batch-dependence`: A sample's scores depend on the others in its batch.
- `stateful`: The model changes its own state when called in eval mode. Its buffers and weights are
  put back afterwards.
- `undecided-samples`: Over 1% of a tree ensemble's samples survived without the solver's proof.
- `certificate-broken`: An attack broke samples that had a certificate.
- `planted-examples-missed`, `planted-test-failed`: The planted-example test was failed, or couldn't
  run.

With the default suite, the first three must concern more than one sample and more than 1% of them,
since fewer may be luck. So must `certificate-broken`, for a smoothed model.

When the user chose the attacks, what the trials break is left out of `robust`, and one such sample
is enough. If only the undefended model's result is untrusted, the verdict still reports a
significant gain, since a baseline that is too high can only hide one.
"""

from collections.abc import Iterator, Mapping

from selfhealing.api.modality import Finding
from selfhealing.harness.evaluation.suite.trials import BY_SCORES, EXACT, KINDS, SOFTENED

_PLANTED_SHARE = 0.95
"""The share of planted examples that an attack must find (Zimmermann et al., 2022)."""
_SUSPICIONS = {
    "black-box-beats-white-box": (
        BY_SCORES,
        "Black-box search on scores alone broke {count} samples that survived the gradient attacks",
    ),
    "transfer-beats-direct": (
        ("transfer",),
        "Transfer from the undefended model broke {count} samples that survived direct attack",
    ),
    "still-rising": (
        (EXACT,),
        "The loss was still rising at the last step: more steps broke {count} samples",
    ),
}

PROOF_BROKEN = Finding(
    "certificate-broken",
    "An attack broke a sample that the solver had proven robust, so nothing is certified.",
    trusted=False,
)


def luck(samples: int) -> int:
    """Return how many samples may fall to a later attack by chance: one, or 1% of them."""
    return max(1, samples // 100)


def from_counts(counts: Mapping[str, int], samples: int, counted: bool) -> Iterator[Finding]:
    """Yield findings from how many samples each kind broke after those before it had failed.

    `counted` says whether the trials' finds are in `robust`: they aren't when the user chose the
    attacks, and then one is enough.
    """
    for code, (kinds, message) in _SUSPICIONS.items():
        count = sum(counts.get(kind, 0) for kind in kinds)
        included = counted or "transfer" in kinds
        if count > (luck(samples) if included else 0):
            if "flat" in counts and kinds is BY_SCORES:
                message = "The model gives no gradient, and search on scores broke {count} samples"
            ending = ", so others may fall too." if included else "; robust leaves these out."
            yield Finding(code, message.format(count=count) + ending, trusted=False)
    if not counted and (count := counts.get(SOFTENED, 0)):
        message = f"A softened gradient broke {count} survivors; robust leaves these out."
        yield Finding("softened-beats-chosen", message, trusted=False)
    if (count := counts.get("flat", 0)) > max(luck(samples), counts.get("survivors", 0) / 2):
        message = f"No input changed the scores of {count} survivors, so the searches were blind."
        yield Finding("flat-scores", message, trusted=False)
    if count := counts.get("cut short", 0):
        message = f"An attack still broke {count} samples in the last round that it was allowed."
        yield Finding("still-breaking", message, trusted=False)
    if count := counts.get("unbounded survivors", 0):
        message = f"{count} samples survived an unbounded budget, so the attacks aren't working."
        yield Finding("unbounded-survivors", message, trusted=False)
    if count := counts.get("certified but broken", 0):
        message = f"An attack broke {count} samples that had a certificate, which is withdrawn."
        yield Finding("certificate-broken", message, trusted=count <= luck(samples))
    if "planted" in counts:
        yield _planted(counts["planted"], counts.get("planted found", 0), counts.get("guessed", 0))


def _planted(planted: int, found: int, guessed: int) -> Finding:
    if not planted:
        message = "No example could be planted: the model's features don't tell its inputs apart."
        return Finding("planted-test-failed", message, trusted=False)
    message = f"The attacks found {found} of {planted} planted examples"
    message += f", and random guesses {guessed}."
    if found >= _PLANTED_SHARE * planted:
        return Finding("planted-examples-found", message)
    return Finding("planted-examples-missed", message, trusted=False)


def solved(samples: int, undecided: int) -> str:
    """Say how many samples of a tree ensemble the solver decided."""
    if not undecided:
        return "A solver decided for each sample whether an example exists."
    return f"A solver decided {samples - undecided} of {samples} samples. The rest were searched."


def checked(counts: Mapping[str, int], default: bool) -> str:
    """Say which kinds of attack the survivors withstood."""
    if not (survivors := counts.get("survivors", 0)):
        return ""
    met = {kind: counts.get(f"met {kind}", 0) for kind in KINDS}
    parts = [
        f"{'all' if count == survivors else count} met {kind}"
        for kind, count in met.items()
        if count
    ]
    if default:
        ending = "each kind went on until it broke no more"
    else:
        ending = "beyond the chosen attacks, each kind had one short trial"
    return f"Of the {survivors} samples that survived, {', '.join(parts)}; {ending}."
