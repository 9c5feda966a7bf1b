"""Trains a contrastive encoder on scikit-learn's digits: `split_batches` matches the full batch, accumulation does not.

The loss matches two noisy views of each image against all other images in the batch, so it is not a sum of
per-micro-batch losses.

python examples/contrastive.py [plot.png]
"""

import sys

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from accumshim import SGDAccumulate, detect, split_batches

if detect().keras == "keras":
    import keras
else:
    from tensorflow import keras

ops = getattr(keras, "ops", keras.backend)

EPOCHS = 10
BATCH_SIZE = 256
MICRO_BATCH_SIZE = 8
ACCUMULATION_STEPS = BATCH_SIZE // MICRO_BATCH_SIZE
LEARNING_RATE = 0.2
PIXEL_COUNT = 64
EMBEDDING_SIZE = 16
LOGIT_SCALE = 10


def compute_contrastive_loss(unused_targets, embeddings):
    """Compute the InfoNCE loss of `embeddings`, which has the shape (batch_size, 2, EMBEDDING_SIZE)."""
    embeddings = embeddings / ops.sqrt(ops.sum(ops.square(embeddings), axis=-1, keepdims=True))
    anchors = embeddings[:, 0]
    positives = embeddings[:, 1]
    logits = LOGIT_SCALE * ops.dot(anchors, ops.transpose(positives))
    log_normalizers = ops.log(ops.sum(ops.exp(logits), axis=-1))
    positive_logits = LOGIT_SCALE * ops.sum(anchors * positives, axis=-1)
    return ops.mean(log_normalizers - positive_logits)


def load_views():
    """Return two noisy views of each image, with the shape (sample_count, 2, PIXEL_COUNT)."""
    rng = np.random.RandomState(0)
    images = rng.permutation(load_digits().data / 16)[: 7 * BATCH_SIZE]
    noise = rng.normal(0, 0.15, (len(images), 2, PIXEL_COUNT))
    return (images[:, None] + noise).astype("float32")


def build_encoder(optimizer):
    views = keras.Input((2, PIXEL_COUNT))
    hidden = keras.layers.Dense(64, activation="tanh")(views)
    model = keras.Model(views, keras.layers.Dense(EMBEDDING_SIZE)(hidden))
    rng = np.random.RandomState(0)
    model.set_weights([rng.normal(0, 0.1, weight.shape) for weight in model.get_weights()])
    model.compile(optimizer, loss=compute_contrastive_loss)
    return model


def train_encoder(model, views, batch_size):
    """Return the validation loss after each epoch. The first `BATCH_SIZE` samples are the validation set."""
    targets = np.zeros((len(views), 2, EMBEDDING_SIZE), "float32")  # Required by `fit`, and ignored by the loss.
    losses = []
    for _ in range(EPOCHS):
        model.fit(views[BATCH_SIZE:], targets[BATCH_SIZE:], batch_size=batch_size, shuffle=False, verbose=0)
        losses.append(model.evaluate(views[:BATCH_SIZE], targets[:BATCH_SIZE], batch_size=BATCH_SIZE, verbose=0))
    return np.array(losses)


def plot_losses(losses_by_label, plot_path):
    figure = Figure(figsize=(6.4, 3.4), tight_layout=True)
    axes = figure.add_subplot(111, xlabel="epoch", ylabel="validation loss", title="Digits, contrastive loss")
    for (label, losses), style in zip(losses_by_label.items(), ["-", "o", "--"]):
        axes.plot(range(1, EPOCHS + 1), losses, style, label=label)
    axes.legend()
    FigureCanvasAgg(figure).print_figure(plot_path, dpi=110)


def main(plot_path="contrastive.png"):
    views = load_views()

    # With accum_iters=1 this is plain SGD. In a TF1 graph, the updates of Keras' SGD race with the backward pass.
    full_batch_model = build_encoder(SGDAccumulate(LEARNING_RATE, accum_iters=1))
    full_batch_losses = train_encoder(full_batch_model, views, BATCH_SIZE)

    split_model = build_encoder(keras.optimizers.SGD(LEARNING_RATE))
    split_batches(split_model, MICRO_BATCH_SIZE)
    split_losses = train_encoder(split_model, views, BATCH_SIZE)

    accumulating_model = build_encoder(SGDAccumulate(LEARNING_RATE, accum_iters=ACCUMULATION_STEPS))
    accumulated_losses = train_encoder(accumulating_model, views, MICRO_BATCH_SIZE)

    split_error = np.abs(split_losses - full_batch_losses).max()
    accumulated_error = np.abs(accumulated_losses - full_batch_losses).max()
    print(f"Maximum loss difference from the full batch: split {split_error:.1e}, accumulated {accumulated_error:.1e}")
    assert split_error < 1e-4
    assert accumulated_error > 0.05

    losses_by_label = {
        f"batch size {BATCH_SIZE}": full_batch_losses,
        f"split_batches, micro-batch size {MICRO_BATCH_SIZE}": split_losses,
        f"micro-batch size {MICRO_BATCH_SIZE}, accum_iters={ACCUMULATION_STEPS}": accumulated_losses,
    }
    plot_losses(losses_by_label, plot_path)
    print(f"Saved {plot_path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
