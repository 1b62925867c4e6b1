"""What the tallies of all shards say about the result, in words."""

from collections.abc import Iterator, Mapping

from selfhealing.api.modality import Finding
from selfhealing.harness.modalities.tensors.trials import BY_SCORES, EXACT, KINDS, SOFTENED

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


def luck(samples: int) -> int:
    """One sample, or 1% of them, may fall to a later attack by chance."""
    return max(1, samples // 100)


def from_counts(counts: Mapping[str, int], samples: int, counted: bool) -> Iterator[Finding]:
    """Findings from how many samples each kind of attack broke after those before it had failed.

    `counted` says whether the trials' finds are in `robust`: they aren't when the user chose the
    attacks, and then one is enough.
    """
    for code, (kinds, message) in _SUSPICIONS.items():
        count, included = sum(counts.get(kind, 0) for kind in kinds), counted or "transfer" in kinds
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


def checked(counts: Mapping[str, int], default: bool) -> str:
    """A sentence on which kinds of attack the survivors withstood."""
    if not (survivors := counts.get("survivors", 0)):
        return ""
    met = {kind: counts.get(f"met {kind}", 0) for kind in KINDS}
    parts = [
        f"{'all' if count == survivors else count} met {kind}"
        for kind, count in met.items()
        if count
    ]
    ending = (
        "each kind went on until it broke no more" if default else "beyond the chosen attacks, "
    )
    ending += "" if default else "each kind had one short trial"
    return f"Of the {survivors} samples that survived, {', '.join(parts)}; {ending}."
