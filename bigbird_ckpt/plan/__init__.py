"""`bigbird-ckpt plan`: will it fit, and how fast will it be?"""

import sys
from collections.abc import Mapping
from typing import Any

from bigbird_ckpt.plan.estimates import plan_memory
from bigbird_ckpt.plan.report import MemoryPlan, PlanRow, check_plot

__all__ = ["MemoryPlan", "PlanRow", "plan_memory", "run"]


def run(params: Mapping[str, Any]) -> None:
    """Prints the report, and draws it if `params["plot"]` names a file."""
    if params["plot"]:
        check_plot(params["plot"])
    plan = plan_memory(
        params, params["task"], lambda line: print(line, file=sys.stderr, flush=True)
    )
    print(plan)
    if params["plot"]:
        plan.plot(params["plot"])
    if plan.refusal:
        raise ValueError(plan.refusal)
