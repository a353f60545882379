"""A stand-in notebook for the rules: run cells, read the findings, and paste their fixes."""

import linecache
import uuid
from types import FunctionType
from unittest.mock import patch

import numpy as np
from datasets import Audio, Dataset, Image

from benchmarks import data
from memguard.cells.maps import intercepting
from memguard.core.options import read_options
from memguard.mapping import pipeline
from memguard.mapping.call.capture import capture_call
from memguard.mapping.planning import Planning
from memguard.mapping.summary.display import Display
from tests.helpers import limit, numbers, saved

APART = ("outlier-row", "unstable-fingerprint")


class Notebook:
    def __init__(self, **names):
        common = {"np": np, "Dataset": Dataset, "Audio": Audio, "Image": Image}
        self.names = {
            "__name__": "cell",
            **common,
            "numbers": numbers,
            "saved": saved,
            "synthetic": data,
            **names,
        }
        self.room, self.gpu_limit = 1000, None

    def run(self, code):
        name = f"<cell {uuid.uuid4().hex}>"
        linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
        exec(compile(code, name, "exec"), self.names)

    def profile(self, code):
        """The report on the cell's last call. Each call hands back its input."""
        reports = []

        def on_call(kind, dataset, args, kwargs):
            options = read_options(limit(self.room), self.gpu_limit)
            reports.append(pipeline.report_on(capture_call(kind, dataset, args, kwargs), options, Display()))
            return dataset

        # The call's place is sought past memguard's own frames, which this one stands in for.
        inside = FunctionType(
            on_call.__code__, {**globals(), "__name__": "memguard.cell"}, closure=on_call.__closure__
        )
        with intercepting(inside, lambda: None):
            self.run(code)
        return reports[-1] if reports else None

    def diagnose(self, code):
        """The same report, with its fixes left untested."""
        with patch.object(Planning, "prove"):
            return self.profile(code)

    def pasted(self, report, rule):
        """What its owner would run next: the rewrite, or a fix that is kept out of it."""
        found = finding(report, rule)
        return found.fix if not found.proven or rule in APART or "by_length(" in found.fix else report.rewrite


def rules(report):
    return [finding.rule for finding in report.findings]


def finding(report, rule):
    assert rule in rules(report), repr(report)
    return report.findings[rules(report).index(rule)]
