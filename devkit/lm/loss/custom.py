"""A user's own loss, on a chunk of rows at a time, with autograd to find its gradient."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F

from devkit.core.errors import Refusal
from devkit.data.formats.conversation import IGNORE
from devkit.lm.loss.base import Chunk, Head, RowLoss, add_gradients, scaled_and_capped

_NEVER = -1e30  # the logit of a token that a teacher lacks. With -inf, a divergence's 0 x log 0 would be NaN.


@dataclass(frozen=True)
class TeacherHead:
    """A frozen model's head, which makes its logits for one chunk of rows at a time."""

    width: int  # of its inputs
    head: Head | None = None  # None if the model's own head has made the logits, which are then the inputs
    weight: torch.Tensor | None = None  # this rank's part, in the compute format
    bias: torch.Tensor | None = None

    @torch.no_grad()
    def logits(self, inputs: torch.Tensor, vocabulary: int) -> torch.Tensor:
        """The fp32 logits, cut or padded to the student's: two models may pad the same tokens to other sizes."""
        if self.head is not None and self.weight is not None:
            inputs = _whole_logits(self.head, inputs.to(self.head.dtype), self.weight, self.bias)
            inputs = scaled_and_capped(inputs, self.head.scale, self.head.cap)
        return F.pad(inputs.float(), (0, vocabulary - inputs.size(1)), value=_NEVER)

    def teach(self, custom: RowLoss) -> RowLoss:
        """`custom`, which takes the teacher's logits, as a loss that takes the inputs of this head."""
        return lambda logits, targets, taught: custom(logits, targets, self.logits(taught, logits.size(1)))


def check_custom_loss(custom: RowLoss, vocabulary: int, device: torch.device, has_teacher: bool = False) -> None:
    """Try the loss on a few rows, to refuse before training one that could not be trained as it is meant."""
    logits = torch.linspace(-1, 1, 3 * vocabulary, device=device).view(3, vocabulary)
    targets = torch.arange(3, device=device) % vocabulary
    taught = -logits if has_teacher else None
    with torch.enable_grad():
        if row_losses(logits.clone(), targets, custom=custom, taught=taught).requires_grad:
            raise Refusal(
                "The loss uses trainable tensors besides its logits, and they would get no gradient from it. "
                "Detach them, or make them part of the model."
            )
        if not row_losses(logits.requires_grad_().clone(), targets, custom=custom, taught=taught).requires_grad:
            raise Refusal(
                "The loss has no gradient for its logits, so nothing would train. Compute it from them with "
                "differentiable torch operations, without detach(), item() or no_grad()."
            )


def row_losses(
    logits: torch.Tensor,
    targets: torch.Tensor,
    *,
    z_loss: float = 0.0,
    custom: RowLoss | None = None,
    taught: torch.Tensor | None = None,
) -> torch.Tensor:
    """One loss for each row of fp32 logits, and 0 where the target is ignored."""
    is_ignored = targets == IGNORE
    # Leaving those rows out would make the host wait for the device. They get a real token, and then count for nothing.
    targets = targets.masked_fill(is_ignored, 0)
    if custom is None:
        losses = F.cross_entropy(logits, targets, reduction="none")
    else:
        # A copy where the z-loss needs them too, because the user's function may write to its logits.
        losses = custom(logits.clone() if z_loss else logits, targets, *(() if taught is None else (taught,)))
    if not isinstance(losses, torch.Tensor) or losses.shape != targets.shape:
        found = f"shape {tuple(losses.shape)}" if isinstance(losses, torch.Tensor) else f"a {type(losses).__name__}"
        raise Refusal(
            f"The loss must return one value for each row: shape {tuple(targets.shape)} for logits of shape "
            f'{tuple(logits.shape)}, but it returned {found}. Pass reduction="none", and take no mean or sum over the '
            "rows: devkit averages them over the whole batch."
        )
    if z_loss:
        losses = losses + z_loss * logits.logsumexp(1).square()
    return losses.float().masked_fill(is_ignored, 0)


def custom_losses(head: Head, chunk: Chunk) -> torch.Tensor:
    """Each row's loss. Adds the rows' gradients to the chunk's."""
    logits = _whole_logits(head, chunk.hidden, chunk.weight, chunk.bias)
    with torch.set_grad_enabled(chunk.gradients is not None):
        final = scaled_and_capped(logits.requires_grad_(), head.scale, head.cap)
        losses = row_losses(
            final, chunk.targets.squeeze(1), z_loss=head.z_loss, custom=head.custom, taught=chunk.taught
        )
    if chunk.gradients is not None:
        (grad_logits,) = torch.autograd.grad(losses, logits, chunk.gradients.grad_scale.flatten().expand_as(losses))
        own = grad_logits.narrow(1, head.first_token, len(chunk.weight))
        # A loss may well be infinite for the token that stood in for an ignored target, and 0 x inf is NaN.
        add_gradients(head, chunk, own.masked_fill(chunk.targets == IGNORE, 0))
    return losses.detach().unsqueeze(1)


def _whole_logits(head: Head, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Every rank's part of the vocabulary, side by side. Each then computes the same loss, and keeps its own part."""
    logits = head.backend.matmul(hidden, weight.T).float()
    if bias is not None:
        logits.add_(bias)
    if head.group is None:
        return logits
    assert head.part_size is not None and head.vocabulary is not None
    own = F.pad(logits, (0, head.part_size - logits.size(1)))  # The last part may be the shorter.
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(head.group))]
    dist.all_gather(parts, own, group=head.group)
    return torch.cat(parts, 1)[:, : head.vocabulary]
