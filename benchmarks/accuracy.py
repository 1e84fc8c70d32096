"""The results of crossent and PyTorch on ill-conditioned inputs, against mpmath's."""

import mpmath
import torch
import torch.nn.functional as F
from harness import print_header, print_row

import crossent as ce

mpmath.mp.dps = 60
FIRST_CLASS = torch.tensor([0])


def compute_exact_log_softmax(logits):
    exact = [mpmath.mpf(x) for x in logits.double().flatten().tolist()]
    log_sum_exp = mpmath.log(mpmath.fsum(map(mpmath.exp, exact)))
    return [x - log_sum_exp for x in exact]


def evaluate_softmax(logits, target=FIRST_CLASS):
    class_index = int(target.argmax() if target.is_floating_point() else target)
    losses = ce.softmax_cross_entropy(logits, target), F.cross_entropy(logits, target)
    return -compute_exact_log_softmax(logits)[class_index], *losses


def evaluate_sigmoid(logit):
    z, y = torch.tensor([logit]), torch.zeros(1)
    losses = ce.sigmoid_cross_entropy(z, y), F.binary_cross_entropy_with_logits(z, y)
    return mpmath.log1p(mpmath.exp(logit)), *losses


def evaluate_kl(logits, target_logits):
    z, t = torch.tensor([logits]), torch.tensor([target_logits])
    exact = mpmath.fsum(
        mpmath.exp(p) * (p - q)
        for p, q in zip(compute_exact_log_softmax(t), compute_exact_log_softmax(z), strict=True)
    )
    torch_loss = F.kl_div(z.log_softmax(1), t.log_softmax(1), reduction="sum", log_target=True)
    return exact, ce.softmax_kl(z, target_logits=t), torch_loss


CASES = {
    "softmax [20, 0], class 0": lambda: evaluate_softmax(torch.tensor([[20.0, 0]])),
    "softmax [−inf, 0], target [0, 1]": lambda: evaluate_softmax(
        torch.tensor([[-torch.inf, 0]]), torch.tensor([[0, 1.0]])
    ),
    "bfloat16 softmax [6, 0], class 0": lambda: evaluate_softmax(
        torch.tensor([[6, 0]], dtype=torch.bfloat16)
    ),
    "float16 softmax of 70,000 zeros": lambda: evaluate_softmax(
        torch.zeros(1, 70_000, dtype=torch.float16)
    ),
    "sigmoid z = −10, y = 0": lambda: evaluate_sigmoid(-10.0),
    "KL of logits [1, 2, 3] from [1, 2, 3.0001]": lambda: evaluate_kl([1.0, 2, 3], [1, 2, 3.0001]),
}

if __name__ == "__main__":
    print_header("Losses", "Input", "Exact", "crossent", "PyTorch")
    for name, case in CASES.items():
        print_row(name, *(f"{float(value) + 0:.6g}" for value in case()))
