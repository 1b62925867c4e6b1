"""Measure the tables of the results pages, and write them into those pages.

Each table is stored in benchmarks/results with the commit that made it. One that takes longer
than `--minutes` is read from there, unless it is named. So is one that needs others' data, unless
`--outside` gives the folder of that. With `--stale`, so is one that was measured on today's source,
which lets a long run resume.
"""

import argparse
import ast
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
TABLES = {
    "autoattack": ("benchmarks.versus_autoattack --published", 50),
    "fast-attacks": ("benchmarks.versus_fast_attacks --outside {outside}", 75),
    "other-threats": ("benchmarks.versus_peers", 8),
    "pass-times": ("benchmarks.pass_times", 8),
    "interfaces": ("benchmarks.interfaces", 18),
    "resnet-healing": ("benchmarks.resnet_healing", 45),
    "corruptions": ("benchmarks.common_corruptions", 25),
    "other-networks": ("benchmarks.other_networks --outside {outside}", 30),
    "real-sizes": ("benchmarks.real_sizes --outside {outside} headline", 150),
    "real-sizes-kinds": ("benchmarks.real_sizes --outside {outside} kinds", 150),
    "real-sizes-costs": ("benchmarks.real_sizes --outside {outside} costs", 60),
    "real-sizes-left-out": ("benchmarks.real_sizes --outside {outside} left-out", 70),
    "real-sizes-baselines": ("benchmarks.real_sizes --outside {outside} baselines", 90),
    "weight-faults": ("benchmarks.weight_faults faults", 6),
    "weight-budgets": ("benchmarks.weight_faults budgets", 3),
    "weight-photographs": (
        "benchmarks.weight_faults photographs --outside {outside} --samples 300",
        45,
    ),
    "weight-other-ways": (
        "benchmarks.weight_faults other_ways --outside {outside} --samples 200",
        40,
    ),
    "weight-language": ("benchmarks.weight_faults language", 25),
    "monitor-false-alarms": ("benchmarks.monitor_alarms false-alarms", 5),
    "monitor-shifts": ("benchmarks.monitor_alarms shifts", 8),
    "monitor-causes": ("benchmarks.monitor_alarms causes", 3),
    "monitor-real-shifts": ("benchmarks.monitor_real_shifts --outside {outside}", 5),
    "monitor-stream": ("benchmarks.monitor_stream", 30),
    "monitor-costs": ("benchmarks.monitor_costs", 4),
    "any-model": ("benchmarks.any_model --outside {outside}", 25),
    "real-shifts": ("benchmarks.real_shifts --outside {outside}", 15),
    "pmp-pretrained": ("benchmarks.pmp_pretrained", 100),
    "pmp-ablation": ("benchmarks.pmp_ablation", 32),
    "text-pid": ("benchmarks.experiments table-4-1 table-4-2", 41),
    "pid-ablation": ("benchmarks.pid_ablation", 12),
    "pid-joined": ("benchmarks.pid_ablation joined", 8),
    "text-defence": ("benchmarks.text_defence", 25),
    "text-slips": (
        "benchmarks.text_slips --misspellings {outside}/charNMT-noise/noise/en.natural",
        20,
    ),
    "text-unusual": ("benchmarks.text_slips --treebanks {outside}/treebanks unusual", 3),
    "guarantee": ("benchmarks.requirements_guarantee --cases 0 1 5", 4),
    "power": ("benchmarks.requirements_power", 3),
    "fairlearn": ("benchmarks.requirements_fairlearn --booster", 20),
    "own-loop": ("benchmarks.requirements_own_loop", 3),
    "rates": ("benchmarks.requirements_rates", 1),
    "smoothness": ("benchmarks.requirements_smoothness", 8),
    "dale": ("benchmarks.experiments requirements-dale", 14),
    "retention": ("benchmarks.experiments retention-blobs", 14),
}
"""Each table's arguments to `python -m` and its CPU minutes. `{outside}` is that option's value."""
PLACE = re.compile(r"<!-- table ([\w-]+) -->\n.*?<!-- end -->", re.S)


def output(*command):
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def measure(name, commit, outside):
    words = TABLES[name][0].split()
    command = [sys.executable, "-m", *(word.format(outside=outside) for word in words)]
    arguments = TABLES[name][0].replace("{outside}/", "").replace("{outside}", "FOLDER")
    lines = output(*command).splitlines()
    table = "\n".join(line for line in lines if line.startswith("|"))
    return f"{table}\n\nMeasured at commit {commit}. To repeat: `python -m {arguments}`.\n"


def is_stale(name):
    """Whether the package's source has changed since the table was measured, comments aside."""
    stored = RESULTS / f"{name}.md"
    found = stored.exists() and re.search(r"at commit (\w+)\. To", stored.read_text("utf-8"))
    if not found:
        return True

    def differs(status, file):
        if status != "M" or not file.endswith(".py"):
            return True
        then, now = output("git", "show", f"{found[1]}:{file}"), (ROOT / file).read_text("utf-8")
        return ast.dump(ast.parse(then)) != ast.dump(ast.parse(now))

    changes = output("git", "diff", "--name-status", "--no-renames", found[1], "--", "src")
    return any(differs(*line.split("\t")) for line in changes.splitlines())


def with_tables(page):
    """The page's text, with each stored table in its place."""

    def stored(place):
        table = (RESULTS / f"{place[1]}.md").read_text("utf-8")
        return f"<!-- table {place[1]} -->\n\n{table}\n<!-- end -->"

    return PLACE.sub(stored, page.read_text("utf-8"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"measure only these of: {', '.join(TABLES)}")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--outside", type=Path, help="the folder of others' data")
    parser.add_argument("--stale", action="store_true", help="skip tables of today's source")
    given = parser.parse_args()
    if unknown := set(given.names) - set(TABLES):
        parser.error(f"there is no table {min(unknown)}")
    names = given.names or [name for name in TABLES if TABLES[name][1] <= given.minutes]
    if given.outside is None:
        if needing := [name for name in given.names if "{outside}" in TABLES[name][0]]:
            parser.error(f"the table {needing[0]} needs --outside")
        names = [name for name in names if "{outside}" not in TABLES[name][0]]
    names = [name for name in names if not given.stale or is_stale(name)]
    print(f"Measuring takes about {sum(TABLES[name][1] for name in names)} CPU minutes.")
    commit = output("git", "describe", "--always", "--dirty", "--exclude=*").strip()
    for name in names:
        (RESULTS / f"{name}.md").write_text(
            measure(name, commit, given.outside and given.outside.resolve()), "utf-8"
        )
    for page in ROOT.glob("docs/*.md"):
        page.write_text(with_tables(page), "utf-8")


if __name__ == "__main__":
    main()
