"""Drawing and scoring tokens, by their definitions."""

import torch
from torch import Tensor

from foveal.backends.backend import Draw, LogitEdits, Scores


def draw_token(logits: Tensor, draw: Draw) -> int:
    if draw.edits is not None:
        logits = _edited(logits, draw.edits)
    if not logits.max().isfinite():
        return -1
    if draw.temperature == 0:
        return int(logits.argmax())
    weights = torch.softmax(logits.double() / draw.temperature, dim=0)
    weights[weights < draw.min_p * weights.max()] = 0
    if 0 < draw.top_k < len(weights):
        weights[weights < weights.topk(draw.top_k).values[-1]] = 0
    if draw.top_p < 1:
        falling = weights.sort(descending=True).values
        mass = falling.cumsum(dim=0)
        weights[weights < falling[torch.searchsorted(mass, draw.top_p * mass[-1])]] = 0
    mass = weights.cumsum(dim=0)
    return int(torch.searchsorted(mass, draw.uniform * mass[-1], right=True))


def score(logits: Tensor, tokens: Tensor, top: int) -> Scores:
    logprobs = torch.log_softmax(logits, dim=1)
    order = logits.argsort(dim=1, descending=True, stable=True)
    return Scores(
        logprobs=logprobs.gather(1, tokens[:, None])[:, 0].cpu().numpy(),
        ranks=((order == tokens[:, None]).int().argmax(dim=1) + 1).int().cpu().numpy(),
        top_tokens=order[:, :top].int().cpu().numpy(),
        top_logprobs=logprobs.gather(1, order[:, :top]).cpu().numpy(),
    )


def pool(logits: Tensor, first: int) -> None:
    """Applies `LogitEdits.pooled_from` to one row, in place."""
    others = logits[:first]
    others.masked_fill_(logits[first:].logsumexp(0) > others.max(), -torch.inf)


def _edited(logits: Tensor, edits: LogitEdits) -> Tensor:
    allowed = slice(None) if edits.allowed is None else torch.from_numpy(edits.allowed)
    edited = torch.full_like(logits, -torch.inf)
    edited[allowed] = logits[allowed]
    edited[torch.from_numpy(edits.biased)] += torch.from_numpy(edits.bias)
    repeated, penalty = torch.from_numpy(edits.repeated), edits.repetition_penalty
    edited[repeated] *= torch.where(edited[repeated] > 0, 1 / penalty, penalty)
    edited[torch.from_numpy(edits.penalized)] -= torch.from_numpy(edits.penalty)
    if edits.pooled_from:
        pool(edited, edits.pooled_from)
    return edited
