"""Equation 6: the optimal transport plan between two sets of frames."""

import numpy as np
import torch
from torch import Tensor

from sedfbda.losses.assignment import solve_assignment, validate_finite_cost

MIN_ASSIGNMENT_SIZE = 128  # from this size, a square problem is solved faster as an assignment than by POT


def exact_plan(cost: Tensor) -> Tensor:
    """The optimal plan (n, m) between uniform weights for `cost`, (n, m). It has mass 1 and no gradient."""
    if not cost.numel():  # POT crashes the process on an empty problem
        return torch.zeros_like(cost)
    matrix = cost.detach().double().cpu().numpy()
    validate_finite_cost(matrix)  # POT would return an all-zero plan
    if len(matrix) == len(matrix.T) >= MIN_ASSIGNMENT_SIZE:
        partners = torch.from_numpy(solve_assignment(matrix)).to(cost.device)
        return torch.zeros_like(cost).scatter_(1, partners[:, None], 1 / len(cost))
    import ot  # a second to import, which a run without transport need not pay

    plan, log = ot.emd([], [], matrix - matrix.min(), numItermax=10**8, log=True)
    if log["result_code"] != 1 or not np.isclose(plan.sum(), 1):
        raise FloatingPointError(f"The transport solver found no plan: {log['warning']}")
    return torch.from_numpy(plan).to(cost)
