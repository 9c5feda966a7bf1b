"""Trains a segmentation_models U-Net with batch-level `bce_dice_loss` and IoU: `split_batches` matches plain `fit`.

Needs standalone Keras and `segmentation_models`. `ci/test -e unet-tf114,unet-tf20` installs them and runs this script.
"""

import keras
import numpy as np
import segmentation_models as sm

from accumshim import SGDAccumulate, split_batches

SAMPLE_COUNT = 24
BATCH_SIZE = 12
MICRO_BATCH_SIZE = 2
LEARNING_RATE = 0.1


def create_data():
    """Return images and masks. Most masks are nearly empty, so Dice on a micro-batch is far from Dice on the batch."""
    rng = np.random.RandomState(0)
    cell_values = rng.rand(SAMPLE_COUNT, 4, 4, 1)
    foreground_probabilities = rng.rand(SAMPLE_COUNT, 1, 1, 1) ** 4
    coarse_masks = cell_values < foreground_probabilities
    masks = coarse_masks.repeat(8, axis=1).repeat(8, axis=2).astype("float32")
    images = (masks + rng.normal(0, 0.3, (SAMPLE_COUNT, 32, 32, 3))).astype("float32")
    return images, masks


def main():
    images, masks = create_data()
    # The model has no BatchNormalization, which would normalize each micro-batch separately.
    model = sm.Unet(
        "vgg16", (32, 32, 3), encoder_weights=None, decoder_use_batchnorm=False, decoder_filters=(16, 16, 8, 8, 8)
    )
    initial_weights = model.get_weights()

    def train_model(optimizer, micro_batch_size, exact=True):
        """Train from `initial_weights`, and return the final weights and the logged metrics in one flat array."""
        model.set_weights(initial_weights)
        model.compile(optimizer, sm.losses.bce_dice_loss, metrics=[sm.metrics.iou_score])
        split_batches(model, micro_batch_size, exact=exact)
        history = model.fit(images, masks, batch_size=BATCH_SIZE, epochs=2, shuffle=False, verbose=0).history
        return np.concatenate([np.ravel(values) for values in [*model.get_weights(), *history.values()]])

    # With accum_iters=1 this is plain SGD. In a TF1 graph, the updates of Keras' SGD race with the backward pass.
    full_batch_result = train_model(SGDAccumulate(LEARNING_RATE, accum_iters=1), micro_batch_size=None)
    exact_result = train_model(keras.optimizers.SGD(LEARNING_RATE), MICRO_BATCH_SIZE)
    averaged_result = train_model(keras.optimizers.SGD(LEARNING_RATE), MICRO_BATCH_SIZE, exact=False)

    exact_error = np.abs(exact_result - full_batch_result).max()
    averaged_error = np.abs(averaged_result - full_batch_result).max()
    print("Maximum difference from the weights and metrics of full-batch training:")
    print(f"  exact=True {exact_error:.1e}, exact=False (mean of the micro-batch losses) {averaged_error:.1e}")
    assert exact_error < 1e-5
    assert averaged_error > 1e-3


if __name__ == "__main__":
    main()
