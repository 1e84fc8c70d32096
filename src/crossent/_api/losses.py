"""Losses of logits."""

from crossent._api import validation
from crossent._api.validation import ProcessGroup, loss_function
from crossent._call import Array, LossCall


@loss_function
def softmax_cross_entropy(
    logits: Array,
    target: Array,
    *,
    axis: int = -1,
    softcap: float | None = None,
    temperature: float = 1.0,
    class_weight: Array = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    sample_weight: Array = None,
    reduction: str = "mean",
    divisor: Array = None,
    process_group: ProcessGroup | None = None,
) -> LossCall:
    """Compute the cross-entropy between a target and the softmax of the logits.

    Per row, loss = −Σ y·ln softmax(z), and its gradient is softmax(z)·Σy − y.

    Args:
        logits: Shape (..., classes) for the default `axis`. −inf masks a class.
        target: Integer class indices of shape (...), or float probabilities of the logits'
            shape. A row of probabilities sums to 1 within 2 %, or to 0 to be ignored.
        axis: The class axis.
        softcap: c > 0, which replaces each finite logit z with c·tanh(z/c).
        temperature: A positive number that divides the logits, after `softcap`.
        class_weight: Non-negative weights of shape (classes,).
        ignore_index: Rows with this class index contribute 0. None ignores no row.
        label_smoothing: ε in [0, 1], which replaces y with (1 − ε)·y + ε/classes.
        z_loss: λ >= 0, which adds λ·logsumexp(z)² to each row's loss.
        sample_weight: Non-negative weights of the unreduced loss's rank, each size equal or 1.
        reduction: "mean" (the sum divided by the total weight), "sum" or "none".
        divisor: A number or 0-d array that replaces the total weight in the mean.
        process_group: A `torch.distributed` group whose ranks hold consecutive slices of the
            classes. Each rank passes the same indices and options, and receives the full loss.

    Returns:
        A scalar, or for reduction="none" an array of the logits' shape without `axis`.

    Raises:
        ValueError: If a shape or option is invalid, or a target or weight is out of range.
            On a GPU, and under JAX's transforms or `torch.func`, such a value produces NaN.
        TypeError: If an argument does not hold real numbers.

    Examples:
        >>> float(softmax_cross_entropy([[20.0, 0.0]], [0]))  # doctest: +ELLIPSIS
        2.06115362...e-09
    """
    call = validation.create_call("softmax_cross_entropy", logits, target)
    validation.add_softmax_options(call, axis, softcap, temperature)
    validation.add_softmax_target(call, target, ignore_index)
    validation.add_cross_entropy_options(
        call, class_weight, label_smoothing, z_loss, is_sharded=process_group is not None
    )
    validation.set_reduction(call, sample_weight, reduction, divisor)
    return validation.shard_call(call, process_group) if process_group is not None else call


@loss_function
def sigmoid_cross_entropy(
    logits: Array,
    target: Array,
    *,
    pos_weight: Array = None,
    label_smoothing: float = 0.0,
    sample_weight: Array = None,
    reduction: str = "mean",
    divisor: Array = None,
) -> LossCall:
    """Compute the binary cross-entropy between a target and the sigmoid of the logits.

    Per element, with a = σ(z), loss = −[y·ln a + (1 − y)·ln(1 − a)], and its gradient is a − y.

    Args:
        logits: z, of any shape.
        target: y, as bools, integers or floats in [0, 1], of the logits' shape.
        pos_weight: Multiplies the term y·ln a. A scalar, or an array of the logits' rank.
        label_smoothing: ε in [0, 1], which replaces y with (1 − ε)·y + ε/2.
        sample_weight: Non-negative weights of the unreduced loss's rank, each size equal or 1.
        reduction: "mean" (the sum divided by the total weight), "sum" or "none".
        divisor: A number or 0-d array that replaces the total weight in the mean.

    Returns:
        A scalar, or for reduction="none" an array of the logits' shape.

    Raises:
        ValueError: If a shape or option is invalid, or a target or weight is out of range.
            On a GPU, and under JAX's transforms or `torch.func`, such a value produces NaN.
        TypeError: If an argument does not hold real numbers.

    Examples:
        >>> float(sigmoid_cross_entropy([-10.0], [0]))  # doctest: +ELLIPSIS
        4.53988992...e-05
    """
    call = validation.create_call("sigmoid_cross_entropy", logits, target)
    validation.add_logits_shaped_operand(
        call, "target", validation.convert_operand(call, "target", target)
    )
    if pos_weight is not None and validation.is_number(pos_weight):
        validation.add_loss_factor(call, "pos_weight", pos_weight, 1.0)
    elif pos_weight is not None:
        validation.add_weight_operand(call, "pos_weight", pos_weight, allow_scalar=True)
    if label_smoothing:
        validation.add_float_option(call, "label_smoothing", label_smoothing, 0.0, max_value=1.0)
    return validation.set_reduction(call, sample_weight, reduction, divisor)


@loss_function
def sigmoid_quadratic(
    logits: Array,
    target: Array,
    *,
    sample_weight: Array = None,
    reduction: str = "mean",
    divisor: Array = None,
) -> LossCall:
    """Compute the quadratic cost between a target and the sigmoid of the logits.

    Per element, with a = σ(z), loss = ½(a − y)², and its gradient is (a − y)·a·(1 − a).

    Args:
        logits: z, of any shape.
        target: y, as bools, integers or floats in [0, 1], of the logits' shape.
        sample_weight: Non-negative weights of the unreduced loss's rank, each size equal or 1.
        reduction: "mean" (the sum divided by the total weight), "sum" or "none".
        divisor: A number or 0-d array that replaces the total weight in the mean.

    Returns:
        A scalar, or for reduction="none" an array of the logits' shape.

    Raises:
        ValueError: If a shape or option is invalid, or a target or weight is out of range.
            On a GPU, and under JAX's transforms or `torch.func`, such a value produces NaN.
        TypeError: If an argument does not hold real numbers.

    Examples:
        >>> float(sigmoid_quadratic([0.0], [1]))
        0.125
    """
    call = validation.create_call("sigmoid_quadratic", logits, target)
    validation.add_logits_shaped_operand(
        call, "target", validation.convert_operand(call, "target", target)
    )
    return validation.set_reduction(call, sample_weight, reduction, divisor)


@loss_function
def softmax_kl(
    logits: Array,
    *,
    target_logits: Array,
    axis: int = -1,
    softcap: float | None = None,
    temperature: float = 1.0,
    sample_weight: Array = None,
    reduction: str = "mean",
    divisor: Array = None,
) -> LossCall:
    """Compute the KL divergence between the softmax distributions of two sets of logits.

    Per row, with p = softmax(target_logits) and q = softmax(logits), loss = Σ p·ln(p/q). It is
    differentiable in both, and has no factor of temperature².

    Args:
        logits: Shape (..., classes) for the default `axis`. −inf masks a class.
        target_logits: Of the logits' shape. `softcap` and `temperature` apply to both.
        axis: The class axis.
        softcap: c > 0, which replaces each finite logit z with c·tanh(z/c).
        temperature: A positive number that divides the logits, after `softcap`.
        sample_weight: Non-negative weights of the unreduced loss's rank, each size equal or 1.
        reduction: "mean" (the sum divided by the total weight), "sum" or "none".
        divisor: A number or 0-d array that replaces the total weight in the mean.

    Returns:
        A scalar, or for reduction="none" an array of the logits' shape without `axis`.

    Raises:
        ValueError: If a shape or option is invalid, or a weight is out of range.
            On a GPU, and under JAX's transforms or `torch.func`, such a value produces NaN.
        TypeError: If an argument does not hold real numbers.

    Examples:
        >>> float(softmax_kl([[1.0, 2.0]], target_logits=[[11.0, 12.0]]))
        0.0
    """
    call = validation.create_call("softmax_kl", logits, target_logits)
    target_array = call.adapter.as_floats("target_logits", target_logits, call.operands["logits"])
    validation.add_logits_shaped_operand(call, "target_logits", target_array)
    validation.add_softmax_options(call, axis, softcap, temperature)
    return validation.set_reduction(call, sample_weight, reduction, divisor)


@loss_function
def softmax_entropy(
    logits: Array,
    *,
    axis: int = -1,
    softcap: float | None = None,
    temperature: float = 1.0,
    sample_weight: Array = None,
    reduction: str = "mean",
    divisor: Array = None,
) -> LossCall:
    """Compute the entropy of the softmax of the logits.

    Per row, with p = softmax(z), H = −Σ p·ln p, and its gradient is −p·(ln p + H).

    Args:
        logits: Shape (..., classes) for the default `axis`. −inf masks a class.
        axis: The class axis.
        softcap: c > 0, which replaces each finite logit z with c·tanh(z/c).
        temperature: A positive number that divides the logits, after `softcap`.
        sample_weight: Non-negative weights of the unreduced loss's rank, each size equal or 1.
        reduction: "mean" (the sum divided by the total weight), "sum" or "none".
        divisor: A number or 0-d array that replaces the total weight in the mean.

    Returns:
        A scalar, or for reduction="none" an array of the logits' shape without `axis`.

    Raises:
        ValueError: If a shape or option is invalid, or a weight is out of range.
            On a GPU, and under JAX's transforms or `torch.func`, such a value produces NaN.
        TypeError: If an argument does not hold real numbers.

    Examples:
        >>> round(float(softmax_entropy([[0.0, 0.0, float("-inf")]])), 6)
        0.693147
    """
    call = validation.create_call("softmax_entropy", logits)
    validation.add_softmax_options(call, axis, softcap, temperature)
    return validation.set_reduction(call, sample_weight, reduction, divisor)


@loss_function
def sigmoid_sparsity_penalty(logits: Array, *, rho: Array) -> LossCall:
    """Compute the sparsity penalty of a layer of sigmoid units.

    With ρ̂ a unit's mean of σ(z) over the examples, the penalty is the sum over the units of the
    Bernoulli KL divergence ρ·ln(ρ/ρ̂) + (1 − ρ)·ln((1 − ρ)/(1 − ρ̂)).

    Args:
        logits: z, of shape (examples, units).
        rho: ρ, the target mean activation in [0, 1]. A scalar, or of shape (units,).

    Returns:
        A scalar.

    Raises:
        ValueError: If a shape is invalid, or `rho` is outside [0, 1].
        TypeError: If an argument does not hold real numbers.

    Examples:
        >>> round(float(sigmoid_sparsity_penalty([[20.0]], rho=0.05)), 6)
        18.801485
    """
    call = validation.create_call("sigmoid_sparsity_penalty", logits)
    if len(call.shape) != 2:
        raise ValueError(f"logits must have shape (examples, units), got {call.shape}.")
    validation.set_axis(call, 0)
    if validation.is_number(rho):
        call.operands["rho"] = validation.validate_float("rho", rho, max_value=1.0)
    elif (rho := validation.convert_operand(call, "rho", rho)).ndim:
        validation.add_vector_operand(call, "rho", rho, call.shape[1], "unit")
    else:
        call.operands["rho"] = rho
    return call
