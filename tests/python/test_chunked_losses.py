"""The losses for post-training, against their papers' formulas on whole logits."""

import pytest
import torch
import torch.nn.functional as F
from support import check, error

import upslope.torch as up
from upslope.torch import chunked_loss as losses

RANDOM = torch.Generator().manual_seed(0)
HIDDEN, FROZEN = torch.randn(2, 4, 5, 8, generator=RANDOM)
WEIGHT, BIAS = 0.3 * torch.randn(11, 8, generator=RANDOM), torch.randn(11, generator=RANDOM)
IDS = torch.randint(11, (4, 5), generator=RANDOM)
KEPT = torch.arange(5) < torch.tensor([[5], [3], [4], [2]])
TARGET = IDS.where(KEPT, -100)


def of_tokens(x, weight, bias=None, temperature=1):
    return (F.linear(x, weight, bias) / temperature).log_softmax(2).gather(2, IDS[..., None])[..., 0]


REFERENCE = of_tokens(FROZEN.double(), WEIGHT.double())


def check_loss(device, ours, reference):
    """Both take the hidden states, the weight and the bias."""
    check(torch.nn.Module(), lambda m, *x: reference(*x), [HIDDEN, WEIGHT, BIAS], device, ours=lambda m, *x: ours(*x))


def log_sigmoid(x):
    return x.sigmoid().log()


# Of the chosen and the rejected sequence's rewards, at a beta of 0.3.
DPO = {
    "sigmoid": lambda w, r: -log_sigmoid(w - r),
    "hinge": lambda w, r: (1 - w + r).clamp(min=0),
    "exo_pair": lambda w, r: sum(q * (q / p).log() for q, p in (((w - r).sigmoid(), 0.9), ((r - w).sigmoid(), 0.1))),
    "nca_pair": lambda w, r: -log_sigmoid(w) - 0.5 * log_sigmoid(-w) - 0.5 * log_sigmoid(-r),
    "robust": lambda w, r: (-0.9 * log_sigmoid(w - r) + 0.1 * log_sigmoid(r - w)) / 0.8,
    "bco_pair": lambda w, r: -log_sigmoid(w) - log_sigmoid(-r),
    "sppo_hard": lambda w, r: (w / 0.3 - 0.5 / 0.3) ** 2 + (r / 0.3 + 0.5 / 0.3) ** 2,
    "apo_zero": lambda w, r: 1 - w.sigmoid() + r.sigmoid(),
    "apo_down": lambda w, r: w.sigmoid() + 1 - (w - r).sigmoid(),
    "discopop": lambda w, r: (s := (20 * (w - r)).sigmoid()) * (r - w).exp() - (1 - s) * log_sigmoid(w - r),
}


@pytest.mark.parametrize("kind", DPO)
def test_dpo(device, kind):
    loss = losses.LigerFusedLinearDPOLoss(
        beta=0.3, loss_type=kind, label_smoothing=0.1 * (kind in ("exo_pair", "robust"))
    )
    check_loss(
        device,
        lambda x, w, b: loss(w, x, TARGET.to(device), b, FROZEN.to(device), WEIGHT.to(device))[0],
        lambda *x: DPO[kind](*(0.3 * ((of_tokens(*x) - REFERENCE) * KEPT).sum(1)).chunk(2)).mean(),
    )


@pytest.mark.parametrize("method", ["CPO", "SimPO", "ORPO"])
def test_the_losses_with_no_reference_model(device, method):
    loss = getattr(losses, f"LigerFusedLinear{method}Loss")()

    def reference(*x):
        sums = (of_tokens(*x) * KEPT).sum(1)
        means = sums / KEPT.sum(1)
        scores = {"CPO": 0.1 * sums, "SimPO": 0.1 * means, "ORPO": means.exp().logit()}[method]
        preference = -log_sigmoid(scores[:2] - scores[2:] - 0.5 * (method == "SimPO")).mean()
        return (0.1 if method == "ORPO" else 1) * preference - sums[:2].sum() / KEPT[:2].sum()

    check_loss(device, lambda x, w, b: loss(w, x, TARGET.to(device), b)[0], reference)
    assert error(loss(WEIGHT, HIDDEN, TARGET, BIAS)[1][3], F.linear(HIDDEN[2:], WEIGHT, BIAS).mean()) < 1e-5


def test_kto(device):
    loss, is_good = losses.LigerFusedLinearKTOLoss(use_ref_model=True), torch.tensor([True, False, False, True])

    def ours(x, w, b):
        rest = (is_good, FROZEN, WEIGHT, torch.zeros(11), torch.tensor([0.4]))
        return loss(x, w, TARGET.to(device), b, *(each.to(device) for each in rest))[0]

    def reference(*x):
        value = (0.1 * (((of_tokens(*x) - REFERENCE) * KEPT).sum(1) - 0.4)).sigmoid()
        return torch.where(is_good, 1 - value, value).mean()

    check_loss(device, ours, reference)


@pytest.mark.parametrize("kind", ["grpo", "dapo", "dr_grpo", "luspo", "cispo", "sapo", "vespo"])
def test_grpo(device, kind):
    level = "sequence" if kind == "luspo" else "token"
    options = {"max_completion_length": 6, "temperature": 0.8, "importance_sampling_level": level}
    loss = losses.LigerFusedLinearGRPOLoss(loss_type=kind, **options)
    advantages = torch.tensor([[1.0], [-0.5], [0.7], [-2.0]])
    old = of_tokens(HIDDEN + 0.3 * FROZEN, WEIGHT, BIAS, 0.8)

    def ours(x, w, b):
        ids, kept, gains, frozen, before = (
            each.to(device) for each in (IDS, KEPT, advantages[:, 0], REFERENCE.float(), old)
        )
        return loss(x, w, ids, kept, gains, b, frozen, before)[0]

    def reference(*x):
        own, lengths = of_tokens(*x, 0.8), KEPT.sum(1, keepdim=True)
        whole = ((own - old) * KEPT).sum(1, keepdim=True).exp()
        ratio = whole ** (1 / lengths) if level == "sequence" else (own - old).exp()
        tau, power, decay = (torch.where(advantages > 0, *pair) for pair in ((1.0, 1.05), (2, 3), (3, 2)))
        gains = {
            "cispo": ratio.clamp(max=0.2).detach() * advantages * own,
            "sapo": 4 / tau * (tau * (ratio - 1)).sigmoid() * advantages,
            "vespo": (whole**power * (decay * (1 - whole)).exp()).detach() * advantages * own,
        }.get(kind, torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages))
        each = 0.04 * ((REFERENCE - own).exp() - (REFERENCE - own) - 1) - gains
        shares = {"grpo": KEPT / lengths / 4, "sapo": KEPT / lengths / 4, "dr_grpo": KEPT / 24, "luspo": lengths / 20}
        return (each * shares.get(kind, KEPT / KEPT.sum())).sum()

    check_loss(device, ours, reference)


def test_distillation(device):
    loss = losses.LigerFusedLinearJSDLoss(0.25, 0.75, beta=0.3, temperature=2, chunk_size=7)

    def reference(*x):
        q, p = (F.linear(*x) / 2).softmax(2), (F.linear(FROZEN.double(), WEIGHT.double()) / 2).softmax(2)
        mixture = 0.3 * p + 0.7 * q
        soft = (0.3 * p * (p / mixture).log() + 0.7 * q * (q / mixture).log()).sum(2)
        return (0.75 * soft - 0.25 * of_tokens(*x))[KEPT].mean()

    check_loss(
        device, lambda x, w, b: loss(x, w, FROZEN.to(device), WEIGHT.to(device), TARGET.to(device), b), reference
    )


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_tokens_scaled_by_their_probability(device, smoothing):
    loss = up.FusedLinearCrossEntropyLoss(None, -100, 0.01, smoothing, "mean", None, False, torch.float32, True)

    def reference(*x):
        logits = F.linear(*x)
        each = F.cross_entropy(logits.mT, IDS, reduction="none", label_smoothing=smoothing)
        return (of_tokens(*x).exp().detach() * (each + 0.01 * logits.logsumexp(2) ** 2))[KEPT].mean()

    check_loss(device, lambda x, w, b: loss(w, x.flatten(0, 1), TARGET.flatten().to(device), b), reference)
