"""The dissertation's systems, as named sets of `heal`'s arguments."""

from collections.abc import Mapping
from typing import Any

from selfhealing.api.errors import unknown

PRESETS: dict[str, dict[str, Any]] = {
    "paper-pmp": {
        "sites": ("input", "penultimate"),
        "embedding": {"name": "vgg-fcn"},
        # The author's step is 4/255 with momentum 0.9, on the mean over 256 samples of twice our
        # loss. Over ten steps, that moves each sample as far as this rate does.
        "controller": {"name": "pmp", "solver": "linearised-msa", "learning_rate": 0.0005},
    },
    "paper-pid": {
        "embedding": {
            "name": "tucker",
            "modes": "features",
            "measure": "singular-values",
            "variance": 0.99,
        },
        "controller": {"name": "pid", "kp": 0.5, "ki": 0.0, "kd": 0.5},
    },
    "author-pid": {
        "sites": ("word-embeddings", "early-blocks"),
        "embedding": {"name": "tucker", "modes": "features", "variance": 0.99, "centred": False},
        "controller": {"name": "pid", "kp": 0.5, "ki": 0.0, "kd": 0.5, "form": "averaged"},
    },
}


def with_preset(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that were given, over their preset's.

    An argument that is None counts as not given. A plugin's table without a name adds to
    the preset's table.
    """
    arguments = {key: value for key, value in given.items() if value is not None}
    if arguments.get("tune") is True:
        arguments["tune"] = {}
    elif arguments.get("tune") is False:
        del arguments["tune"]
    name = arguments.get("preset")
    if name is not None and str(name) not in PRESETS:
        raise unknown("preset", name, PRESETS)
    for key, preset in PRESETS.get(str(name), {}).items():
        value = arguments.get(key, preset)
        adds = isinstance(preset, Mapping) and isinstance(value, Mapping) and "name" not in value
        arguments[key] = {**preset, **value} if adds else value
    return arguments
