"""Writes the baseline's figures into docs/performance.md and the README, and draws their chart.

    python asv_benchmarks/page.py

In either page, a block lies between the lines `<!-- name -->` and `<!-- /name -->`.
"""

import argparse
import ast
import itertools
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import chart
from benchmarks.gpu import CAP, best_peer, capped_mean, read_records
from benchmarks.problems import CLASSES, KNOWN_SLOW, is_filter, is_random, name_of

# What an H100 or an H200 sustains, in TFLOP/s. Single precision takes six bfloat16 products on the tensor cores.
TENSOR_RATES = {"float16": 800, "bfloat16": 800, "int8": 1500, "float8_e4m3fn": 1500, "float32": 133, "complex64": 133}
DOUBLE_TENSOR_RATE, FMA_RATE, DOUBLE_FMA_RATE = 60, 60, 30
LAUNCH_SECONDS = 3e-6  # between two events around an empty kernel
FFT_PASSES = 9

LOSS = 0.95  # a smaller difference is within a run's noise
# For each kind of whole job: the benchmarks that track our time and its ratio to the peer's, and that peer.
JOBS = {
    "Filters and morphology": ("drop_in.AgainstPeers", "the faster of `cupyx.scipy` and cuCIM"),
    "Medians and quantiles": ("order_statistics.OrderStatistics", "the faster of those two, or `cupy.median`"),
    "Long filters": ("long_filters.LongFilter", "`cupyx.scipy.signal`"),
    "Fused functions": ("fused_functions.AgainstUndecorated", "the undecorated function on CuPy and our filters"),
    "Training steps": ("torch_models.TrainingStep", "the model before `convert`"),
}


def floor_seconds(problem, record, copy_rate):
    """The time that its bytes or its arithmetic need, whichever is longer."""
    double = problem["dtype"] in ("float64", "complex128")
    if is_filter(problem) or problem.get("precision") == "ieee":
        rate = DOUBLE_FMA_RATE if double else FMA_RATE
    else:
        rate = TENSOR_RATES.get(problem["dtype"], DOUBLE_TENSOR_RATE)
    memory, arithmetic = record["bytes"] / copy_rate, record["flops"] / rate / 1e12
    if problem.get("method") == "auto":
        arithmetic = min(arithmetic, FFT_PASSES * memory)
    return LAUNCH_SECONDS + max(memory, arithmetic)


@dataclass(frozen=True)
class Row:
    name: str
    ours: float = math.nan
    peer: float = math.nan
    floor: float = math.nan
    peer_name: str = "not measured"

    @property
    def speed_up(self):
        return self.peer / self.ours


def row_of(problem, records, copy_rate):
    name = name_of(problem)
    if name not in records:
        return Row(name)
    record = records[name]
    if "ckarray" in record["failed"]:
        return Row(name, peer_name="ckarray failed")
    peer, peer_name = best_peer(record)
    return Row(name, record["seconds"]["ckarray"], peer, floor_seconds(problem, record, copy_rate), peer_name)


def figure(value, unit=""):
    """Three digits, or all those before the point."""
    if value is None or math.isnan(value):
        return "–"
    return f"{value:.{max(0, 2 - math.floor(math.log10(abs(value) or 1)))}f}{unit}"


def times(ratio):
    return "–" if math.isnan(ratio) else f"{ratio:.{2 if ratio < 10 else 1}f}×"


def typeset(name):
    return re.sub(r"(?<=\d)x(?=\d)", "×", name).replace("->", "→")


def table(headings, rows, text=(0,)):
    """The columns that `text` does not list hold numbers."""
    rule = "|".join("---" if column in text else "--:" for column in range(len(headings)))
    first, *others = (f"| {' | '.join(map(str, cells))} |" for cells in (headings, *rows))
    return "\n".join([first, f"|{rule}|", *others])


def microseconds(*seconds):
    return [figure(each * 1e6) for each in seconds]


class Run:
    """The files that `make baseline` keeps."""

    def __init__(self, folder):
        self.machine, records = read_records(folder / "gpu.jsonl")
        (path,) = folder.glob("*-existing.json")
        self.asv = json.loads(path.read_text("utf-8"))
        self.card = self.asv["params"]["machine"].upper()
        self.classes = {
            kind: [row_of(problem, records, self.machine["copy rate"]) for problem in problems]
            for kind, problems in CLASSES.items()
        }
        compared = {kind: [row for row in rows if not math.isnan(row.speed_up)] for kind, rows in self.classes.items()}
        self.compared = {kind: rows for kind, rows in compared.items() if rows}
        self.jobs = {kind: rows for kind, (benchmarks, _) in JOBS.items() if (rows := self.jobs_of(benchmarks))}

    def results(self, benchmark):
        """By the tuple of their parameters. One that failed or was skipped is NaN."""
        values, params, *_ = self.asv["results"].get(benchmark, [None, []])
        cases = itertools.product(*([ast.literal_eval(text) for text in texts] for texts in params))
        return {case: math.nan if value is None else value for case, value in zip(cases, values or (), strict=False)}

    def jobs_of(self, benchmarks):
        ours, ratios = (self.results(f"{benchmarks}.track_{name}") for name in ("ckarray", "ratio"))
        rows = (Row(*case, seconds, seconds / ratios[case]) for case, seconds in ours.items())
        return [row for row in rows if not math.isnan(row.speed_up)]

    def jobs_headline(self):
        means = {kind: capped_mean(row.speed_up for row in rows) for kind, rows in self.jobs.items()}
        least, most = min(means, key=means.get), max(means, key=means.get)
        return (
            f"![Speed-ups of whole jobs on an {self.card}](docs/jobs.svg)\n\n"
            f"On an {self.card}, the mean speed-up of a kind of [whole job](docs/performance.md#whole-jobs) is from\n"
            f"{times(means[least])} ({least}) to {times(means[most])} ({most})."
        )

    def by_job(self):
        def section(kind, rows):
            cells = ([row.name, *microseconds(row.ours, row.peer), times(row.speed_up)] for row in rows)
            return f"{kind}, against {JOBS[kind][1]}:\n\n{table(['Job', 'ckarray, µs', 'Peer, µs', 'Speed-up'], cells)}"

        opening = "These are from the same run, and their results are not compared with the peer's."
        chart = "![Speed-ups of whole jobs](jobs.svg)"
        return "\n\n".join([opening, chart, *itertools.starmap(section, self.jobs.items())])

    def headline(self):
        rows = [row for kind, rows in self.compared.items() if kind != KNOWN_SLOW for row in rows]
        means = {kind: self.mean(kind) for kind in self.compared if kind != KNOWN_SLOW}
        losses = sum(row.speed_up < LOSS for row in rows)
        least, most = min(means, key=means.get), max(means, key=means.get)
        return (
            f"Against the fastest of cuBLAS, cuDNN, PyTorch and `cupyx.scipy` on an {self.card}, the mean speed-up of\n"
            f"a class of problems is from {times(means[least])} ({least}) to {times(means[most])} ({most}).\n"
            f"[Performance](docs/performance.md) lists the losses too: {losses} of these {len(rows)} problems, and\n"
            "the known slow cases."
        )

    def mean(self, kind):
        return capped_mean(row.speed_up for row in self.compared[kind])

    def by_class(self):
        def cells(kind, rows):
            count = len(rows) if len(rows) == len(CLASSES[kind]) else f"{len(rows)} of {len(CLASSES[kind])}"
            means = map(geometric_mean, zip(*((row.ours, row.peer, row.floor) for row in rows), strict=True))
            ratios = [row.speed_up for row in rows]
            losses = sum(ratio < LOSS for ratio in ratios)
            return [kind, count, *microseconds(*means), times(self.mean(kind)), times(min(ratios)), losses]

        versions = ", ".join(f"{name} {version}" for name, version in self.machine["versions"].items())
        headings = ["Class", "Problems", "ckarray, µs", "Best peer, µs", "Floor, µs", "Speed-up", "Worst", "Losses"]
        return (
            f"From one `make bench` of commit `{self.asv['commit_hash'][:8]}`, on an {self.machine['card']} that "
            f"copies at {self.machine['copy rate'] / 1e12:.2f} TB/s,\nwith {versions}.\n\n"
            "![Speed-ups over the best peer, by class of problem](performance.svg)\n\n"
            f"{table(headings, itertools.starmap(cells, self.compared.items()))}\n\n"
            f"Times and speed-ups are geometric means, and in the latter no problem counts as more than {CAP}×.\n"
            f"A loss is a speed-up under {LOSS}×."
        )

    def rows_of(self, kind):
        rows, note = self.classes[kind], ""
        if is_random(kind):
            rows = [row for row in rows if not row.speed_up >= LOSS]
            note = f"Only the losses among its {len(CLASSES[kind])} problems are listed.\n\n"
        if not rows:
            return f"None of its {len(CLASSES[kind])} problems is a loss."
        headings = ["Problem", "ckarray, µs", "Best peer, µs", "Floor, µs", "Speed-up", "Peer"]
        cells = (
            [typeset(row.name), *microseconds(row.ours, row.peer, row.floor), times(row.speed_up), row.peer_name]
            for row in rows
        )
        return note + table(headings, cells, text=(0, 5))

    def by_problem(self):
        return "\n\n".join(f"### {kind}\n\n{self.rows_of(kind)}" for kind in CLASSES if kind != KNOWN_SLOW)

    def host(self):
        warm, ratios = (self.results(f"host.WarmCall.track_{name}") for name in ("host", "against_matmul"))
        further = self.results("host.FurtherLaunch.track_host")
        cold, cached = (self.results(f"host.FirstCall.track_{name}") for name in ("compiling", "from_the_disk_cache"))
        calls = [[*case, *microseconds(warm[case]), times(ratios[case])] for case in warm]
        calls += [[f"a further launch: {name}", *microseconds(seconds), ""] for (name,), seconds in further.items()]
        firsts = [[*case, figure(cold[case]), figure(cached[case])] for case in cold]
        importing = self.results("host.track_import_after_numpy").get((), math.nan)
        return (
            f"{table(['Warm call', 'Host time, µs', 'Against `cupy.matmul`'], calls)}\n\n"
            f"{table(['First call of a process', 'Compiling, s', 'From the disk cache, s'], firsts)}\n\n"
            f"After NumPy, `import ckarray` takes {figure(importing * 1e3)} ms."
        )

    def cpu(self):
        ratios = self.results("cpu.AgainstScipy.track_auto")
        cases, dtypes = ([*dict.fromkeys(key[part] for key in ratios)] for part in range(2))
        rows = [[typeset(case), *(times(1 / ratios[case, dtype]) for dtype in dtypes)] for case in cases]
        return (
            f'The speed-up of `convolve` with `method="auto"` over the better of `scipy.signal.convolve` and\n'
            f"`scipy.ndimage.convolve`, on one thread ({self.asv['params']['cpu']}):\n\n"
            f"{table(['Data, by the taps on each axis', *dtypes], rows)}"
        )

    def pages(self):
        """The blocks of each page. A run with no whole jobs leaves theirs alone."""
        readme = {"speed": self.headline()}
        performance = {"classes": self.by_class(), "slow": self.rows_of(KNOWN_SLOW), "problems": self.by_problem()}
        if self.jobs:
            readme["jobs"], performance["jobs"] = self.jobs_headline(), self.by_job()
        return {"README.md": readme, "docs/performance.md": performance | {"host": self.host(), "cpu": self.cpu()}}


def filled(text, blocks):
    for name, block in blocks.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        text = f"{text[: text.index(opening)]}{opening}\n\n{block}\n\n{text[text.index(closing) :]}"
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", nargs="?", type=Path, default=Path(__file__).parents[1], help="the checkout")
    root = parser.parse_args().root
    baseline = root / "asv_benchmarks" / "baseline"
    if not (baseline / "gpu.jsonl").exists():
        parser.error(f"{baseline} holds no run on a GPU; `make baseline` keeps one there")
    run = Run(baseline)
    for name, blocks in run.pages().items():
        (root / name).write_text(filled((root / name).read_text("utf-8"), blocks), "utf-8")
    chart.draw(run.compared, run.card, root / "docs" / "performance.svg")
    if run.jobs:
        chart.draw(run.jobs, run.card, root / "docs" / "jobs.svg")


if __name__ == "__main__":
    main()
