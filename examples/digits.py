"""Trains on scikit-learn's digits with a large batch, with accumulation and with a small batch. The first two match.

python examples/digits.py [plot.png]
"""

import sys

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from accumshim import AdamAccumulate, detect

if detect().keras == "keras":
    import keras
else:
    from tensorflow import keras

EPOCHS = 12
LEARNING_RATE = 0.003
# A prime number, so that each epoch ends in a partial batch: 125 samples, or 7 micro-batches of 16 and one of 13.
TRAINING_SAMPLE_COUNT = 1277
CONFIGURATIONS = [  # (label, batch_size, accum_iters)
    ("batch size 128", 128, 1),
    ("micro-batch size 16, accum_iters=8", 16, 8),
    ("batch size 16", 16, 1),
]


def load_data():
    """Return the training set and the test set, each as images and one-hot labels."""
    digits = load_digits()
    permutation = np.random.RandomState(0).permutation(len(digits.data))
    x = (digits.data[permutation] / 16).astype("float32")
    y = np.eye(10, dtype="float32")[digits.target[permutation]]
    x_train, x_test = np.split(x, [TRAINING_SAMPLE_COUNT])
    y_train, y_test = np.split(y, [TRAINING_SAMPLE_COUNT])
    return (x_train, y_train), (x_test, y_test)


def create_optimizer(accum_iters):
    if accum_iters == 1 and detect().backend == "eager":
        return keras.optimizers.Adam(LEARNING_RATE)
    # In a TF1 graph, the updates of Keras' Adam race with the backward pass. accum_iters=1 is Adam without that race.
    return AdamAccumulate(LEARNING_RATE, accum_iters=accum_iters)


def build_model(accum_iters):
    inputs = keras.Input((64,))
    hidden = keras.layers.Dense(32, activation="tanh")(inputs)
    model = keras.Model(inputs, keras.layers.Dense(10, activation="softmax")(hidden))
    rng = np.random.RandomState(0)
    model.set_weights([rng.normal(0, 0.1, weight.shape) for weight in model.get_weights()])
    model.compile(create_optimizer(accum_iters), loss="categorical_crossentropy")
    return model


def train_model(model, x, y, batch_size, label):
    """Return the training loss of each epoch, and print the progress on one line that starts with `label`."""
    losses = []
    for epoch in range(1, EPOCHS + 1):
        history = model.fit(x, y, batch_size=batch_size, shuffle=False, verbose=0).history
        losses.extend(history["loss"])
        print(f"\r{label:35} epoch {epoch:2}/{EPOCHS}  loss {losses[-1]:.4f}", end="", flush=True)
    return losses


def plot_losses(losses_by_label, plot_path):
    figure = Figure(figsize=(6.4, 3.4), tight_layout=True)
    axes = figure.add_subplot(111, xlabel="epoch", ylabel="training loss", title="Digits, Adam")
    for (label, losses), style in zip(losses_by_label.items(), ["-", "o", "--"]):
        axes.plot(range(1, EPOCHS + 1), losses, style, label=label)
    axes.legend()
    FigureCanvasAgg(figure).print_figure(plot_path, dpi=110)


def main(plot_path="digits.png"):
    print(detect())
    (x_train, y_train), (x_test, y_test) = load_data()

    final_weights = []
    losses_by_label = {}
    for label, batch_size, accum_iters in CONFIGURATIONS:
        model = build_model(accum_iters)
        losses_by_label[label] = train_model(model, x_train, y_train, batch_size, label)
        predicted_classes = model.predict(x_test, verbose=0).argmax(axis=1)
        accuracy = np.mean(predicted_classes == y_test.argmax(axis=1))
        print(f"  test accuracy {accuracy:.1%}")
        final_weights.append(np.concatenate([weight.ravel() for weight in model.get_weights()]))

    large_batch_weights, accumulated_weights, small_batch_weights = final_weights
    accumulated_error = np.abs(accumulated_weights - large_batch_weights).max()
    small_batch_error = np.abs(small_batch_weights - large_batch_weights).max()
    print("Maximum weight difference from batch size 128:")
    print(f"  accumulated {accumulated_error:.1e}, plain small batch {small_batch_error:.1e}")

    plot_losses(losses_by_label, plot_path)
    print(f"Saved {plot_path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
