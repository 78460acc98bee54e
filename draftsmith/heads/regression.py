"""The linear regression with which a new head's first weights are fitted to the verifier's states."""

import torch
from torch import Tensor

RIDGE = 1e-3
ROWS_PER_DIMENSION = 14  # a fit should get this many rows for each dimension of its inputs


def ridge_fit(inputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The matrix of a weighted ridge regression, scaled so that its results have an RMS of 1."""
    weighted = inputs * (weights / weights.sum())[:, None]
    gram = inputs.T @ weighted
    matrix = torch.linalg.solve(gram + RIDGE * gram.diag().mean() * torch.eye(len(gram)), weighted.T @ targets).T
    return matrix / (inputs @ matrix.T).square().mean().sqrt()
