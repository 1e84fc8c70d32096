"""Time each command as a whole process, against an equivalent script. Linux only."""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
from harness import format_shape, measure_median_times, print_header, print_row

ROUNDS = 3
# The baseline uses NumPy, which is faster than scikit-learn's log_loss at every size.
SCORE = """
import json, numpy as np, pandas as pd
table = pd.read_csv("table.csv"){}
table.pop("id")
labels = table.pop("label")
chosen = table.to_numpy()[np.arange(len(table)), table.columns.get_indexer(labels)]
print(json.dumps(dict(cross_entropy=-np.log(chosen).mean())))
"""
JOIN = '.drop(columns="label").merge(pd.read_csv("solution.csv"), on="id", validate="1:1")'
TRAIN = """
import pickle, numpy as np, pandas as pd
from sklearn import compose, impute, metrics, model_selection, neural_network, preprocessing
from sklearn.pipeline import make_pipeline
table = pd.read_csv("table.csv", index_col="id")
y = table.pop("label")
X, test_X, y, test_y = model_selection.train_test_split(table, y, test_size=0.2, stratify=y)
numbers = make_pipeline(impute.SimpleImputer(strategy="median", add_indicator=True),
                        preprocessing.StandardScaler())
inputs = compose.make_column_transformer(
    (numbers, list(X.select_dtypes("number"))), sparse_threshold=0,
    remainder=preprocessing.OneHotEncoder(handle_unknown="ignore"))
model = make_pipeline(inputs, preprocessing.FunctionTransformer(np.float32),
                      neural_network.MLPClassifier(64, batch_size=32, max_iter=5,
                                                   early_stopping=True)).fit(X, y)
print(metrics.log_loss(test_y, model.predict_proba(test_X)))
pickle.dump(model, open("model.pickle", "wb"))
"""
PREDICT = """
import pickle, pandas as pd
model, table = pickle.load(open("model.pickle", "rb")), pd.read_csv("table.csv", index_col="id")
labels = table.pop("label")
probabilities = pd.DataFrame(model.predict_proba(table), table.index, model.classes_)
probabilities.assign(label=labels).to_csv("baseline.csv")
"""
TRAINING = "train table.csv --target label --epochs 5 --save model --force"


class Process:
    def __init__(self, *arguments):
        self.command, self.megabytes = [sys.executable, *arguments], 0

    def __call__(self):
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            process = subprocess.Popen(self.command, stdout=output, stderr=errors)
            _, process.returncode, usage = os.wait4(process.pid, 0)
            output.seek(0), errors.seek(0)
            if process.returncode:
                raise RuntimeError(errors.read())
            self.output, self.megabytes = output.read(), usage.ru_maxrss * 1024 / 1e6


def make_command(command):
    return Process("-m", "crossent.cli", *command.split())


def write_csv(name, columns):
    import duckdb
    import pandas as pd

    duckdb.execute("SET enable_progress_bar = false")
    duckdb.from_df(pd.DataFrame(columns)).write_csv(name)


def write_forecasts(random, row_count, class_count):
    names = np.array([f"c{k}" for k in range(class_count)], object)
    ids = random.permutation(row_count)
    labels = names[random.integers(class_count, size=row_count)]
    probabilities = dict(
        zip(names, random.dirichlet(np.ones(class_count), row_count).T, strict=True)
    )
    write_csv("table.csv", {"id": ids, "label": labels} | probabilities)
    write_csv("solution.csv", {"id": np.arange(row_count), "label": labels[np.argsort(ids)]})


def write_examples(random, row_count, column_count):
    """Write a table with six classes, a fifth of its columns text, and 3 % of numbers missing."""
    words = np.array([f"w{k}" for k in range(9)], object)
    numbers = random.normal(size=(column_count - column_count // 5, row_count)).round(4)
    columns = {"id": np.arange(row_count), "label": words[numbers[:6].argmax(axis=0)]}
    numbers[random.random(numbers.shape) < 0.03] = np.nan
    columns |= {f"x{k}": column for k, column in enumerate(numbers)}
    columns |= {f"t{k}": random.choice(words, row_count) for k in range(column_count // 5)}
    write_csv("table.csv", columns)


def write_models(random, row_count, column_count):
    write_examples(random, 900, column_count)
    make_command(TRAINING)(), Process("-c", TRAIN)()
    write_examples(random, row_count, column_count)


def write_images(random, count, *shape):
    for name, array in (
        ("train-images-idx3-ubyte", random.integers(256, size=(count, *shape), dtype=np.uint8)),
        ("train-labels-idx1-ubyte", np.zeros(count, np.uint8)),
    ):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        Path(name).write_bytes(header + array.tobytes())


# Job name: (command, baseline script, input writer, shapes).
JOBS = {
    "score": ("score table.csv --truth label --json", SCORE.format(""), write_forecasts,
              [(700, 7), (170_000, 7), (1_700_000, 7), (2300, 730)]),
    "score-joined": ("score table.csv --truth label --solution solution.csv --id id --json",
                     SCORE.format(JOIN), write_forecasts,
                     [(83_000, 3), (830_000, 3)]),
    "train": (TRAINING, TRAIN, write_examples,
              [(900, 17), (9000, 17), (90_000, 17), (1900, 610)]),
    "predict": ("predict model table.csv -o predictions.csv --force", PREDICT, write_models,
                [(900, 17), (37_000, 17), (370_000, 17)]),
    "autoencode": ("autoencode . --iterations 30", None, write_images,
                   [(600, 11, 9), (5300, 23, 19)]),
    "neuron": ("neuron", None, None, [()]),
    "derive": ("derive", None, None, [()]),
    "help": ("--help", None, None, [()]),
}  # fmt: skip


def measure_job(command, script, write_inputs, shape):
    """Return (seconds, megabytes) for the command, and for the script if there is one."""
    implementations = {"crossent": make_command(command)}
    if script:
        implementations["script"] = Process("-c", script)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        if write_inputs:
            # Use a subprocess, because a child inherits its parent's peak memory.
            with multiprocessing.Pool(1) as pool:
                pool.apply(write_inputs, (np.random.default_rng(0), *shape))
        seconds = measure_median_times(implementations, ROUNDS)
    if write_inputs is write_forecasts:
        losses = (
            json.loads(process.output)["cross_entropy"] for process in implementations.values()
        )
        np.testing.assert_allclose(*losses, rtol=1e-12)
    return [(seconds[name], process.megabytes) for name, process in implementations.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    results = {
        (job, shape): measure_job(*JOBS[job][:3], shape)
        for job in parser.parse_args().only
        for shape in JOBS[job][3]
    }
    speed_ups = {
        case: measurements[1][0] / measurements[0][0]
        for case, measurements in results.items()
        if measurements[1:]
    }
    title = "Median seconds and peak memory, worst first"
    print_header(title, "Command", "Shape", "crossent", "Script", "Speed-up")
    for job, shape in sorted(results, key=lambda case: speed_ups.get(case, np.inf)):
        costs = [f"{seconds:.2f} s, {size:,.0f} MB" for seconds, size in results[job, shape]]
        remaining_cells = [f"{speed_ups[job, shape]:.2f}×"] if costs[1:] else ["", ""]
        print_row(job, format_shape(shape), *costs, *remaining_cells)
    print_header("Growth at ten times the rows", "Command", "From", "Time", "Peak memory")
    for (job, shape), (crossent_costs, *_) in results.items():
        if shape and (larger := results.get((job, (10 * shape[0], *shape[1:])))):
            print_row(
                job,
                format_shape(shape),
                *(f"{x:.1f}×" for x in np.divide(larger[0], crossent_costs)),
            )


if __name__ == "__main__":
    main()
