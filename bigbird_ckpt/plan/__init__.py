"""`bigbird-ckpt plan`: will it fit, and how fast will it be?"""

import sys
from collections.abc import Mapping
from typing import Any

from bigbird_ckpt.config.commands import PlanSettings
from bigbird_ckpt.plan.estimates import plan_memory
from bigbird_ckpt.plan.report import MemoryPlan, PlanRow, check_plot

__all__ = ["MemoryPlan", "PlanRow", "plan_memory", "run"]


def run(params: Mapping[str, Any]) -> None:
    """Prints the report, and draws it if the setting `plot` names a file."""
    options = PlanSettings.from_params(params)
    if options.plot:
        check_plot(options.plot)
    plan = plan_memory(params, options.task, lambda line: print(line, file=sys.stderr, flush=True))
    print(plan)
    if options.plot:
        plan.plot(options.plot)
    if plan.refusal:
        raise ValueError(plan.refusal)
