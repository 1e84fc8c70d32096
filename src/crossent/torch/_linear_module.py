"""`LinearCrossEntropyLoss`, which `crossent.torch` imports on first use."""

import torch
from torch import Tensor

from crossent.torch import linear_cross_entropy


class LinearCrossEntropyLoss(torch.nn.LinearCrossEntropyLoss):
    """A `torch.nn.LinearCrossEntropyLoss` that calls `crossent.torch.linear_cross_entropy`.

    Args:
        in_features: The size of the input's last dimension.
        num_classes: The number of classes.
        out_features: The shape of the positions, for a loss with several targets per row.
        bias: Whether the linear layer has a bias.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        reduction: "mean", "sum" or "none".
        weight: Class weights of shape (classes,).
        ignore_index: Rows with this class index contribute 0. None means −100.
        label_smoothing: ε in [0, 1], which replaces y with (1 − ε)·y + ε/classes.
        options: Ignored. It selects the chunking in PyTorch.

    Raises:
        RuntimeError: From PyTorch's constructor, if `weight` or `label_smoothing` is invalid.
        ValueError: From `forward`, if a shape or option is invalid, or a class index is out of
            range on the CPU.
        TypeError: From `forward`, if `input` does not have a floating-point dtype.

    Examples:
        >>> loss = LinearCrossEntropyLoss(3, 2).requires_grad_(False)
        >>> _ = torch.nn.init.zeros_(loss.linear.weight)
        >>> loss(torch.ones(1, 3), torch.tensor([0]))
        tensor(0.6931)
    """

    # Pickles refer to the public name.
    __module__ = "crossent.torch"

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        shape = self.num_classes, *self.out_features
        weight, bias = self.linear.weight, self.linear.bias
        return linear_cross_entropy(
            input,
            weight.unflatten(0, shape) if self.out_features else weight,
            target,
            linear_bias=None if bias is None else bias.reshape(shape),
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
        )
