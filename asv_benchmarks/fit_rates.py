"""Fits the cost models' rates to the times that sweep.py wrote, and writes a file for CKARRAY_RATES. Needs no GPU.

The unknowns are the rates' logarithms, held near where the sweep had them, so a rate that it says nothing of stays put.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from calls import call_of
from recorder import RecordedArray, Recorder
from scipy.optimize import least_squares

from ckarray._front.calls import REQUESTS, Binding
from ckarray._plan import planner, rates
from ckarray._plan.target import Target

SHARED_ERROR_WEIGHT = 0.3  # of an error that all of a problem's kernels share, and that so changes no choice
ANCHOR_WEIGHT = 0.1  # of a rate's own change, against one time's error
OUTLIER_ERROR = 0.1  # from which a time counts less
WIDEST_FACTOR = 8
EVALUATIONS = 12
HELD_OUT = 3  # one problem in so many tells whether the fit generalises


class TracedRates(rates.Rates):
    """Notes the tables that are read, since a kernel's estimate depends on few of them."""

    def __init__(self, tables):
        super().__init__(tables)
        self.read = set()

    def __getitem__(self, family):
        self.read.add(family)
        return super().__getitem__(family)


class Model:
    """The timed fits of a sweep. Their estimates follow `self.rates`, which is changed in place."""

    def __init__(self, sweep):
        card = sweep["card"]
        self.rates = TracedRates(card["rates"])
        target = replace(Target.of(*card["target"]), rates=self.rates)
        Recorder(target)
        self.names = [(table, name) for table, values in card["rates"].items() for name in values if values[name]]
        self.start = np.array([card["rates"][table][name] for table, name in self.names], float)
        self.fits, self.tables, problems, cycles = [], [], [], []
        for number, row in enumerate(sweep["rows"]):
            function, operands, options = call_of(row["problem"], RecordedArray)
            binding = Binding(REQUESTS[function](*operands, **options))
            found = planner.fits(binding.request.described(binding.call()).problem, target)
            by_config = {repr(each.fit.config): each.fit for each in reversed(found)}
            for config, seconds in row["seconds"].items():
                self.rates.read.clear()
                by_config[config].cycles()
                self.fits.append(by_config[config])
                self.tables.append({*self.rates.read})
                problems.append(number)
                cycles.append(seconds * card["hertz"])
        self.problems, self.measured = np.array(problems), np.log(cycles)

    def estimated(self, changes, wanted=None):
        """The logarithms of the cycles, with those of the rates changed so. Only `wanted` fits are worked out."""
        for (table, name), value in zip(self.names, self.start * np.exp(changes), strict=True):
            setattr(self.rates[table], name, float(value))
        wanted = range(len(self.fits)) if wanted is None else wanted
        return np.log([max(self.fits[place].cycles(), 1) for place in wanted])

    def fitted(self, chosen):
        """The changes that best explain the `chosen` times."""
        places = np.flatnonzero(chosen)
        problems = self.problems[places]
        same = problems[:, None] == problems
        weights = np.eye(len(places)) - (1 - SHARED_ERROR_WEIGHT) * same / same.sum(1)
        readers = [np.flatnonzero([table in self.tables[place] for place in places]) for table, _ in self.names]
        anchors, step = ANCHOR_WEIGHT * np.eye(len(self.names)), 0.01

        def errors(changes):
            return np.append(weights @ (self.estimated(changes, places) - self.measured[places]), anchors @ changes)

        def jacobian(changes):
            base, slopes = self.estimated(changes, places), np.zeros((len(places), len(self.names)))
            for column, (rows, nudge) in enumerate(zip(readers, step * np.eye(len(self.names)), strict=True)):
                slopes[rows, column] = (self.estimated(changes - nudge, places[rows]) - base[rows]) / -step
            return np.vstack([weights @ slopes, anchors])

        # A model may subtract a share from 1.
        most = np.where([name.endswith("_share") for _, name in self.names], np.maximum(1 / self.start, 1.001), np.inf)
        bounds = -np.log(WIDEST_FACTOR), np.log(np.minimum(most, WIDEST_FACTOR))
        options = {"loss": "soft_l1", "f_scale": OUTLIER_ERROR, "max_nfev": EVALUATIONS}
        return least_squares(errors, np.zeros(len(self.names)), jacobian, bounds, **options).x

    def scores(self, changes, chosen):
        """The median error of an estimate, and the mean regret of the kernel whose estimate is least."""
        estimated, regrets = self.estimated(changes), []
        for number in np.unique(self.problems[chosen]):
            measured = self.measured[own := self.problems == number]
            regrets.append(measured[estimated[own].argmin()] - measured.min())
        return np.expm1(np.median(abs(estimated - self.measured)[chosen])), np.expm1(np.mean(regrets))

    def tables_with(self, changes):
        self.estimated(changes, ())
        return {table: vars(self.rates[table]) for table in self.rates.tables}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("times", type=Path, help="what sweep.py wrote")
    parser.add_argument("rates", type=Path, help="the file to write")
    args = parser.parse_args(arguments)
    sweep = json.loads(args.times.read_text())
    model = Model(sweep)
    held_out = model.problems % HELD_OUT == 0
    for label, changes in ("before", np.zeros(len(model.names))), ("after", model.fitted(~held_out)):
        print(
            "On problems that the fit has not seen, {}: error {:.1%}, regret {:.1%}".format(
                label, *model.scores(changes, held_out)
            )
        )
    tables = model.tables_with(model.fitted(np.ones_like(held_out)))
    origin = f"# Fitted to {len(model.fits)} times on {sweep['card']['name']}, from seed {sweep['seed']}.\n"
    args.rates.expanduser().write_text(origin + rates.as_text(tables), "utf-8")
    print(f"To use these rates, set CKARRAY_RATES={args.rates.expanduser().resolve()}")


if __name__ == "__main__":
    main()
