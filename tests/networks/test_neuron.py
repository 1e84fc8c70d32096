import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import expit

from crossent.networks import DivergenceError
from crossent.networks._neuron import train_neuron


@pytest.mark.parametrize(
    ("start", "loss", "output"),
    [
        ((0.6, 0.9), "quadratic", "0.093956"),
        ((0.6, 0.9), "cross-entropy", "0.011638"),
        ((2, 2), "quadratic", "0.202848"),
        ((2, 2), "cross-entropy", "0.012009"),
    ],
)
def test_final_outputs_match_the_exact_gradients(start, loss, output):
    assert f"{train_neuron(*start, loss=loss).output[-1]:.6f}" == output


@pytest.mark.parametrize("loss", ["quadratic", "cross-entropy"])
def test_several_inputs_follow_the_finite_difference_gradient(loss):
    inputs, start = np.array([0.5, -2.0, 3.0]), np.array([0.3, 0.1, -0.4, 0.2])

    def compute_cost(parameters):
        output = expit(parameters[:3] @ inputs + parameters[3])
        if loss == "quadratic":
            return (output - 0.7) ** 2 / 2
        return -0.7 * np.log(output) - 0.3 * np.log(1 - output)

    trajectory = train_neuron(start[:3], start[3], loss=loss, inputs=inputs, target=0.7, steps=1)
    change = start - np.append(trajectory.weights[1], trajectory.bias[1])
    np.testing.assert_allclose(change / 0.15, approx_fprime(start, compute_cost), rtol=1e-5)


def test_invalid_input_is_rejected():
    with pytest.raises(ValueError, match="one weight"):
        train_neuron([1, 2], 0)
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        train_neuron(1, 0, target=2)
    with pytest.raises(DivergenceError, match="too large"):
        train_neuron(1, 0, inputs=1e200)
