"""Distillation by the generalised Jensen-Shannon divergence (Agarwal et al. 2024)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from torch.utils.checkpoint import checkpoint

from upslope.torch._losses import CrossEntropyLoss, js_divergence
from upslope.torch.chunked_loss._head import Head


@dataclass(eq=False)
class LigerFusedLinearJSDLoss(nn.Module):
    """The hard loss is the cross entropy with the labels, and the soft one the divergence from the teacher."""

    weight_hard_loss: float = 0.5
    weight_soft_loss: float = 0.5
    beta: float = 0.5
    ignore_index: int = -100
    temperature: float = 1.0
    compiled: bool = True
    chunk_size: int = 1024
    return_soft_hard_loss: bool = False

    def __post_init__(self) -> None:
        super().__init__()
        if self.temperature <= 0 or self.chunk_size < 1:
            raise ValueError(f"{type(self).__name__}: temperature and chunk_size must be positive")

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        true_labels: Tensor,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
    ) -> Any:
        if not student_input.shape[:-1] == teacher_input.shape[:-1] == true_labels.shape:
            raise ValueError(
                f"{type(self).__name__}: the student, the teacher and the labels must have the same tokens"
            )
        rows = (student_input.flatten(0, -2), teacher_input.flatten(0, -2), true_labels.flatten())
        sums = torch.zeros(2, device=student_input.device)
        for x, teacher_x, labels in zip(*(each.split(self.chunk_size) for each in rows), strict=True):
            heads = Head(x, student_weight, student_bias), Head(teacher_x, teacher_weight, teacher_bias)
            sums = sums + checkpoint(self._of_chunk, *heads, labels, use_reentrant=False, preserve_rng_state=False)
        soft, hard = sums / (true_labels != self.ignore_index).sum().clamp(min=1)
        loss = self.weight_soft_loss * soft + self.weight_hard_loss * hard
        return (loss, soft.detach(), hard.detach()) if self.return_soft_hard_loss else loss

    def _of_chunk(self, student: Head, teacher: Head, labels: Tensor) -> Tensor:
        logits = linear(*student)
        with torch.no_grad():
            log_p = (linear(*teacher).float() / self.temperature).log_softmax(1)
        # As in Liger, a student has logits of 0 for the tokens that only the teacher knows.
        unknown = len(teacher.weight) - len(student.weight)
        padded = pad(logits, (0, unknown)) if unknown > 0 else logits
        log_q = (padded.float() / self.temperature).log_softmax(1)
        soft = js_divergence(log_q, log_p, beta=self.beta)[0][:, 0].where(labels != self.ignore_index, 0).sum()
        if not self.weight_hard_loss and not self.return_soft_hard_loss:
            return torch.stack([soft, torch.zeros_like(soft)])
        return torch.stack([soft, CrossEntropyLoss(ignore_index=self.ignore_index, reduction="sum")(logits, labels)])


class LigerFusedLinearJSD(nn.Module):
    """The soft loss alone."""

    def __init__(
        self,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if accum_dtype is not None:
            raise ValueError("LigerFusedLinearJSD: accum_dtype is not served. The gradient is summed in its own type")
        self.loss = LigerFusedLinearJSDLoss(0, 1, jsd_beta, ignore_index, temperature)

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None = None,
    ) -> Tensor:
        if shift_labels is None:
            shift_labels = student_input.new_full(
                student_input.shape[:-1], self.loss.ignore_index + 1, dtype=torch.long
            )
        return self.loss(student_input, student_weight, teacher_input, teacher_weight, shift_labels)
