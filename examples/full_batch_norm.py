"""Trains a ResNet on scikit-learn's digits: `batch_norm="full_batch"` matches the full batch, accumulation does not.

With accumulation, BatchNormalization normalizes over the two samples of a micro-batch. Needs TensorFlow 2.2 or later,
or Keras 3.

python examples/full_batch_norm.py [plot.png]
"""

import sys

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from accumshim import SGDAccumulate, adjust_batch_norm, detect, get_split_plan, split_batches

if detect().keras == "keras":
    import keras
else:
    from tensorflow import keras

layers = keras.layers

EPOCHS = 6
BATCH_SIZE = 32
MICRO_BATCH_SIZE = 2
ACCUMULATION_STEPS = BATCH_SIZE // MICRO_BATCH_SIZE
TRAINING_SAMPLE_COUNT = 8 * BATCH_SIZE
VALIDATION_SAMPLE_COUNT = 4 * BATCH_SIZE
LEARNING_RATE = 0.3
CHANNEL_COUNT = 16
BLOCK_COUNT = 2
BATCH_NORM_MOMENTUM = 0.7  # With the default of 0.99, the moving statistics would lag behind in so short a run.
# The split run differs only in float32 rounding, which changes the loss by about 1e-6. The factor of 100 allows for
# other kernels, and is still 500 times below the smallest difference that is expected from accumulation.
MAX_SPLIT_ERROR = 1e-4
MIN_ACCUMULATED_ERROR = 0.05


def load_data():
    """Return the training set and the validation set, each as images and one-hot labels."""
    digits = load_digits()
    sample_count = TRAINING_SAMPLE_COUNT + VALIDATION_SAMPLE_COUNT
    permutation = np.random.RandomState(0).permutation(len(digits.images))[:sample_count]
    x = (digits.images[permutation, :, :, None] / 16).astype("float32")
    y = np.eye(10, dtype="float32")[digits.target[permutation]]
    x_train, x_validation = np.split(x, [TRAINING_SAMPLE_COUNT])
    y_train, y_validation = np.split(y, [TRAINING_SAMPLE_COUNT])
    return (x_train, y_train), (x_validation, y_validation)


def apply_normalized_convolution(features, strides=1):
    features = layers.Conv2D(CHANNEL_COUNT, 3, strides=strides, padding="same", use_bias=False)(features)
    return layers.BatchNormalization(momentum=BATCH_NORM_MOMENTUM)(features)


def build_resnet(optimizer):
    """Return a compiled model. It uses ELU, because a rounding error can flip the gradient of ReLU from 0 to 1."""
    images = keras.Input((8, 8, 1))
    features = layers.ELU()(apply_normalized_convolution(images, strides=2))
    for _ in range(BLOCK_COUNT):
        residual = layers.ELU()(apply_normalized_convolution(features))
        features = layers.ELU()(layers.Add()([features, apply_normalized_convolution(residual)]))
    model = keras.Model(images, layers.Dense(10, activation="softmax")(layers.GlobalAveragePooling2D()(features)))
    rng = np.random.RandomState(0)
    # Only the kernels have random initial values.
    model.set_weights([rng.normal(0, 0.1, value.shape) if value.ndim > 1 else value for value in model.get_weights()])
    model.compile(optimizer, loss="categorical_crossentropy")
    return model


def train_model(model, training_set, validation_set, batch_size):
    """Return the validation loss after each epoch. It depends on the weights and on the moving statistics."""
    losses = []
    for _ in range(EPOCHS):
        model.fit(*training_set, batch_size=batch_size, shuffle=False, verbose=0)
        losses.append(model.evaluate(*validation_set, batch_size=VALIDATION_SAMPLE_COUNT, verbose=0))
    return np.array(losses)


def plot_losses(losses_by_label, plot_path):
    figure = Figure(figsize=(6.4, 3.4), tight_layout=True)
    axes = figure.add_subplot(111, xlabel="epoch", ylabel="validation loss", title="Digits, ResNet")
    for (label, losses), style in zip(losses_by_label.items(), ["-", "o", "--"]):
        axes.plot(range(1, EPOCHS + 1), losses, style, label=label)
    axes.legend()
    FigureCanvasAgg(figure).print_figure(plot_path, dpi=110)


def main(plot_path="full_batch_norm.png"):
    training_set, validation_set = load_data()

    full_batch_model = build_resnet(keras.optimizers.SGD(LEARNING_RATE))
    full_batch_losses = train_model(full_batch_model, training_set, validation_set, BATCH_SIZE)

    # `adjust_batch_norm` makes the moving statistics decay at the same rate per update as in the other two runs.
    accumulating_model = build_resnet(SGDAccumulate(LEARNING_RATE, accum_iters=ACCUMULATION_STEPS))
    adjust_batch_norm(accumulating_model, ACCUMULATION_STEPS)
    accumulated_losses = train_model(accumulating_model, training_set, validation_set, MICRO_BATCH_SIZE)

    split_model = build_resnet(keras.optimizers.SGD(LEARNING_RATE))
    split_batches(split_model, MICRO_BATCH_SIZE, batch_norm="full_batch")
    split_losses = train_model(split_model, training_set, validation_set, BATCH_SIZE)
    print(get_split_plan(split_model))

    split_error = np.abs(split_losses - full_batch_losses).max()
    accumulated_error = np.abs(accumulated_losses - full_batch_losses).max()
    print(f"Maximum loss difference from the full batch: split {split_error:.1e}, accumulated {accumulated_error:.1e}")
    assert split_error < MAX_SPLIT_ERROR
    assert accumulated_error > MIN_ACCUMULATED_ERROR

    losses_by_label = {
        f"batch size {BATCH_SIZE}": full_batch_losses,
        'split_batches, batch_norm="full_batch"': split_losses,
        f"micro-batch size {MICRO_BATCH_SIZE}, accum_iters={ACCUMULATION_STEPS}": accumulated_losses,
    }
    plot_losses(losses_by_label, plot_path)
    print(f"Saved {plot_path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
