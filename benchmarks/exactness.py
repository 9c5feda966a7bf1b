"""Compares each contender's weights with full-batch training, as computed by the tests' float64 NumPy reference.

Adam applies five updates with a learning rate of 0.02. Each result is the maximum absolute error of any weight.
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from contenders import ACCUMSHIM, CONTENDERS, OPTIMIZER_OPTIONS, list_alternatives
from framework import EFFECTIVE_BATCH_SIZE, IS_KERAS3, MICRO_BATCH_SIZE, STACK_DESCRIPTION, keras

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))
import reference  # noqa: E402

LEARNING_RATE = 0.02
UPDATE_COUNT = 5
ADAM_OPTIONS_BY_CASE = {
    "plain": {},
    "clipped": {"clipvalue": 0.1},
    "decaying": {"decay": 0.5},
    "resumed": {},  # The model is saved and loaded in the middle of an accumulation cycle.
    "unequal": {},  # The last micro-batch of every accumulation cycle has one sample.
}


def build_compiled_model(contender_name, adam_options):
    inputs = keras.Input((3,))
    hidden = keras.layers.Dense(5, activation="tanh")(inputs)
    model = keras.Model(inputs, keras.layers.Dense(2)(hidden))
    model.set_weights(reference.create_initial_weights())

    adam_options = dict(adam_options, lr=LEARNING_RATE)
    if IS_KERAS3 and "decay" in adam_options:
        decay_rate = adam_options.pop("decay")
        adam_options["lr"] = keras.optimizers.schedules.InverseTimeDecay(LEARNING_RATE, 1, decay_rate)
    with mock.patch.dict(OPTIMIZER_OPTIONS["Adam"], adam_options):
        model, optimizer = CONTENDERS[contender_name](model, "Adam")
    model.compile(optimizer, loss="mse")
    return model


def save_and_load(model):
    custom_objects = {cls.__name__: cls for cls in (type(model), type(model.optimizer))}
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory, "model.keras" if IS_KERAS3 else "model.h5"))
        model.save(path)
        return keras.models.load_model(path, custom_objects=custom_objects)


def compute_max_error(contender_name, case):
    adam_options = ADAM_OPTIONS_BY_CASE[case]
    model = build_compiled_model(contender_name, adam_options)

    batch_size = EFFECTIVE_BATCH_SIZE
    if case == "unequal":
        batch_size -= MICRO_BATCH_SIZE - 1
    sample_count = UPDATE_COUNT * batch_size
    x, y = reference.create_data(UPDATE_COUNT * EFFECTIVE_BATCH_SIZE)
    x = x[:sample_count]
    y = y[:sample_count]

    # Call `fit` once per accumulation cycle, and twice for the third cycle.
    resume_index = 2 * batch_size + EFFECTIVE_BATCH_SIZE // 2
    boundaries = sorted({resume_index, *range(0, sample_count + 1, batch_size)})
    for start, stop in zip(boundaries, boundaries[1:]):
        if case == "resumed" and start == resume_index:
            model = save_and_load(model)
        model.fit(x[start:stop], y[start:stop], batch_size=MICRO_BATCH_SIZE, shuffle=False, verbose=0)

    reference_optimizer = reference.Adam(reference.create_initial_weights(), LEARNING_RATE, **adam_options)
    expected_weights = reference.train_on_batches(reference_optimizer, x, y, batch_size)
    actual_weights = [weight for layer in model.layers for weight in layer.get_weights()]
    return max(np.abs(actual - expected).max() for actual, expected in zip(actual_weights, expected_weights))


def main():
    print(STACK_DESCRIPTION)
    for contender_name in (ACCUMSHIM, *list_alternatives("Adam", "fit")):
        cells = []
        for case in ADAM_OPTIONS_BY_CASE:
            try:
                cells.append(f"{case} {compute_max_error(contender_name, case):.0e}")
            except Exception as error:
                cells.append(f"{case} raises {type(error).__name__}")
        print(f"    {contender_name:34}", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
