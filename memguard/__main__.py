"""Run a script with its maps and its memory guarded: python -m memguard [options] script.py [arguments]"""

from __future__ import annotations

import argparse
import builtins
import os
import sys
import types
from pathlib import Path

from memguard.core.errors import MemGuardError
from memguard.core.guard.armed import armed_source, trim
from memguard.core.guard.crash_log import accounts
from memguard.core.guard.guard import missing_part
from memguard.guarding import Guarding, explainer_for
from memguard.mapping.summary.console import Console
from memguard.notebook.arguments import PARSER, line_of, with_units_joined
from memguard.report.report import Report


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m memguard", description=__doc__, parents=[PARSER], allow_abbrev=False
    )
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args(with_units_joined(sys.argv[1:]))
    try:
        line, source = line_of(given, "run", ""), Path(given.script).read_bytes()
    except (MemGuardError, OSError) as error:
        parser.error(str(error))
    for text in filter(None, (*accounts(), missing_part())):
        print(f"memguard: {text}", file=sys.stderr)
    # As Python itself would. runpy would put this module back before the script's own exit handlers run.
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(script).update(__file__=os.path.abspath(given.script), __builtins__=builtins, __cached__=None)
    start = len(sys.argv) - len(given.arguments) - 1  # argparse drops a leading --
    sys.argv, sys.path[0] = (
        sys.argv[start - (sys.argv[start] == "--") :],
        os.path.dirname(os.path.realpath(given.script)),
    )
    text, limit = source.decode(errors="replace"), line.options.memory_limit
    cards: list[Report] = []
    explainer = explainer_for(vars(script), text, line.options, cards.append, is_script=True)
    try:
        with (
            explainer.explaining(),
            Guarding(line.options, line.batch_size, Console).watching(),
            armed_source("script", text, limit, vars(script), explainer.on_stop, title=given.script),
        ):
            exec(compile(source, vars(script)["__file__"], "exec", dont_inherit=True), vars(script))
    except (Exception, KeyboardInterrupt) as error:
        trim(error)
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        for card in cards:
            print(f"\n{card!r}", file=sys.stderr)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
