"""Serves the sigmoid focal loss of each of (N, C) logits, and its derivative.

With q the probability that a logit gives to the truth, the loss is -alpha (1 - q)^gamma log q for
the row's `target`, and has 1 - alpha for every other class. A `target` of C is the background.
"""

import torch
from torch import Tensor

from roikernels.torch.mmcv._tensors import fill, widened

__all__ = ["sigmoid_focal_loss_backward", "sigmoid_focal_loss_forward"]

_LEAST = torch.finfo(torch.float32).tiny  # The extension keeps q above this in every type.


def _terms(
    input: Tensor, target: Tensor, weight: Tensor, gamma: float, alpha: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return a mask of the targets, q, 1 - q, and the factor of log q."""
    is_target = target[:, None] == torch.arange(input.shape[1], device=input.device)
    p = widened(input).sigmoid()
    q, wrong = torch.where(is_target, p, 1 - p), torch.where(is_target, 1 - p, p)
    factor = wrong**gamma
    factor = torch.where(is_target, factor * -alpha, factor * (alpha - 1))
    return is_target, q, wrong, factor * weight[target, None] if weight.numel() else factor


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    last = input.shape[1] - (1 if weight.numel() else 0)  # The background has no weight.
    if target.numel() and (greatest := int(target.max())) > last:
        raise ValueError(
            f"sigmoid_focal_loss needs each target to be at most {last}, got {greatest}"
        )
    _, q, _, factor = _terms(input, target, weight, gamma, alpha)
    fill(output, factor * q.clamp(min=_LEAST).log())


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    is_target, q, wrong, factor = _terms(input, target, weight, gamma, alpha)
    slope = factor * (wrong - gamma * q * q.clamp(min=_LEAST).log())
    fill(grad_input, torch.where(is_target, slope, -slope))
