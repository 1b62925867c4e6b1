"""Wong et al.'s published MNIST network on all 10,000 test images, at Linf 0.3."""

import sys
import time

import selfhealing as sh
from benchmarks.subjects import FAST_FGSM

AUTOATTACK = 0.8288
"""From the README of fra31/auto-attack."""


def main():
    model, data = FAST_FGSM.load()
    start = time.process_time()
    result = sh.evaluate(model, data, eps=FAST_FGSM.eps)
    print(result, f"{time.process_time() - start:.0f} CPU seconds", sep="\n")
    print(f"robust {result.robust.value:.2%}, and AutoAttack's published figure {AUTOATTACK:.2%}")
    print(result.samples["broken_by"].value_counts().to_string())
    sys.exit(result.robust.value > AUTOATTACK)


if __name__ == "__main__":
    main()
