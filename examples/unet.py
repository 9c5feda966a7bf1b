"""Fine-tunes a segmentation_models U-Net as is common on Kaggle: frozen encoder, callbacks, unfreezing and reloading.

Needs standalone Keras and `segmentation_models`. `ci/test -e unet-tf114,unet-tf20` installs them and runs this script.
"""

import itertools
import os
import tempfile

import keras
import numpy as np
import segmentation_models as sm

from accumshim import AdamAccumulate

MICRO_BATCH_SIZE = 2
ACCUMULATION_STEPS = 4
STEPS_PER_EPOCH = 6
SAMPLE_COUNT = MICRO_BATCH_SIZE * STEPS_PER_EPOCH


def generate_batches():
    coarse_masks = np.random.RandomState(0).rand(SAMPLE_COUNT, 4, 4, 1).round()
    masks = coarse_masks.repeat(8, axis=1).repeat(8, axis=2).astype("float32")
    images = masks.repeat(3, axis=3)
    for start in itertools.cycle(range(0, SAMPLE_COUNT, MICRO_BATCH_SIZE)):
        stop = start + MICRO_BATCH_SIZE
        yield images[start:stop], masks[start:stop]


def train_model(model, epochs, callback):
    model.fit_generator(generate_batches(), STEPS_PER_EPOCH, epochs=epochs, verbose=2, callbacks=[callback])


def get_encoder_kernel(model):
    return model.get_layer("conv0").get_weights()[0]


def main():
    model = sm.Unet(
        "resnet18", (32, 32, 3), encoder_weights=None, encoder_freeze=True, decoder_filters=(32, 16, 8, 8, 8)
    )
    optimizer = AdamAccumulate(lr=0.002, accum_iters=ACCUMULATION_STEPS)
    model.compile(optimizer, "binary_crossentropy")
    initial_encoder_kernel = get_encoder_kernel(model)

    # Train the decoder. The loss cannot improve by `min_delta`, so the second epoch halves the learning rate.
    reduce_learning_rate = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=100)
    train_model(model, epochs=2, callback=reduce_learning_rate)
    assert np.array_equal(get_encoder_kernel(model), initial_encoder_kernel)
    assert np.isclose(keras.backend.get_value(optimizer.lr), 0.001)

    # Unfreeze the encoder, train all layers, and load the checkpoint.
    sm.utils.set_trainable(model, recompile=False)
    model.compile(optimizer, "binary_crossentropy")
    with tempfile.TemporaryDirectory() as directory:
        checkpoint_path = os.path.join(directory, "unet.h5")
        train_model(model, epochs=1, callback=keras.callbacks.ModelCheckpoint(checkpoint_path))
        loaded_model = keras.models.load_model(checkpoint_path)
    assert not np.array_equal(get_encoder_kernel(model), initial_encoder_kernel)

    # The epoch ended 2 micro-batches into an accumulation cycle, and the checkpoint includes their gradients.
    assert optimizer.pending == 2
    assert loaded_model.optimizer.pending == 2
    model.optimizer.flush()
    loaded_model.optimizer.flush()
    weight_pairs = zip(model.get_weights(), loaded_model.get_weights())
    max_error = max(np.abs(original - loaded).max() for original, loaded in weight_pairs)
    print(f"Maximum weight difference after loading and flushing an incomplete cycle: {max_error:.1e}")
    assert max_error < 1e-6


if __name__ == "__main__":
    main()
