"""Save and load a table model. docs/your-files.md specifies the format.

Changing a field's meaning requires a new VERSION, and `load_model` must still read older versions.
Adding a field that older releases can ignore does not.
"""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from crossent.cli._tables.atomic_write import write_atomically
from crossent.cli._tables.features import Features, NumberFeature, TextFeature
from crossent.networks.model import ACTIVATIONS, LOSSES, Network, Parameters

FORMAT, VERSION = "crossent-table-model", 1


class Model(NamedTuple):
    target: str
    classes: list[str]
    features: Features
    network: Network
    # ID columns, which are copied to the predictions.
    ids: list[str]


def save_model(model: Model, path: Path, *, replace: bool) -> None:
    tensors = {}
    for layer, (weights, biases) in enumerate(zip(*model.network.parameters, strict=True)):
        tensors[f"layers.{layer}.weights"] = np.ascontiguousarray(weights)
        tensors[f"layers.{layer}.biases"] = np.ascontiguousarray(biases)
    # The keys are explicit, so that renaming an attribute cannot change the format.
    description = {
        "target": model.target,
        "classes": model.classes,
        "ids": model.ids,
        "activation": model.network.activation,
        "loss": model.network.loss,
        "numbers": [
            {"name": name, "fill": fill, "mean": mean, "scale": scale, "flags_missing": flags}
            for name, fill, mean, scale, flags in model.features.numbers
        ],
        "texts": [{"name": name, "categories": texts} for name, texts in model.features.texts],
    }
    metadata = {
        "format": FORMAT,
        "format_version": str(VERSION),
        "model": json.dumps(description, allow_nan=False),
    }
    with write_atomically(path, replace=replace) as file:
        file.write(safetensors.numpy.save(tensors, metadata))


def load_model(path: Path) -> Model:
    # Open the file first, because Python's OSError names the path and the cause.
    path.open("rb").close()
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _check_format(metadata.get("format") == FORMAT, "its format field differs")
            if (version := int(metadata["format_version"])) == VERSION:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                return _parse_version_1(json.loads(metadata["model"]), tensors)
    except (
        safetensors.SafetensorError,
        LookupError,
        TypeError,
        ValueError,
        OverflowError,
        RecursionError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a valid model from `crossent train`: {cause}.") from None
    raise ValueError(
        f"{path} has format version {version}, but this crossent reads only {VERSION}. Upgrade it."
    )


def _parse_version_1(description: dict[str, Any], tensors: dict[str, Any]) -> Model:
    numbers = [
        NumberFeature(
            _validate_strings([entry["name"]])[0],
            float(entry["fill"]),
            float(entry["mean"]),
            float(entry["scale"]),
            bool(entry["flags_missing"]),
        )
        for entry in description["numbers"]
    ]
    texts = [
        TextFeature(_validate_strings([entry["name"]])[0], _validate_strings(entry["categories"]))
        for entry in description["texts"]
    ]
    for feature in numbers:
        is_valid = math.isfinite(feature.fill + feature.mean + feature.scale) and feature.scale > 0
        _check_format(is_valid, "a column's scaling is out of range")
    features, parameters = Features(numbers, texts), Parameters([], [])
    width = features.width
    _check_format(bool(width and tensors), "it has no inputs or no layers")
    for layer in range((len(tensors) + 1) // 2):
        weights, biases = (tensors[f"layers.{layer}.{kind}"] for kind in ("weights", "biases"))
        _check_format(
            biases.ndim == 1 and weights.shape == (width, len(biases)), "its layer shapes disagree"
        )
        parameters.weights.append(weights.astype(np.float64))
        parameters.biases.append(biases.astype(np.float64))
        width = len(biases)
    classes = _validate_strings(description["classes"])
    _check_format(
        width == len(set(classes)) == len(classes) > 1, "its classes and outputs disagree"
    )
    _check_format(
        all(np.isfinite(array).all() for array in tensors.values()), "a weight is not finite"
    )
    network = Network(parameters, description["activation"], description["loss"])
    _check_format(
        network.activation in ACTIVATIONS and network.loss in LOSSES,
        "its activation or loss is unknown",
    )
    (target,) = _validate_strings([description["target"]])
    return Model(target, classes, features, network, _validate_strings(description["ids"]))


def _validate_strings(values: object) -> list[str]:
    if not (isinstance(values, list) and all(isinstance(value, str) for value in values)):
        raise ValueError("a name is not text")
    return list(values)


def _check_format(condition: bool, cause: str) -> None:
    if not condition:
        raise ValueError(cause)
