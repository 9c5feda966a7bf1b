"""Trains KerasCV's YOLOv8, whose loss is normalized by a sum over the batch: `split_batches` matches plain `fit`.

Needs TensorFlow 2.15 and keras-cv. `ci/test -e yolo-tf215` installs them and runs this script.
"""

import keras
import keras_cv
import numpy as np

from accumshim import split_batches

BATCH_SIZE = 8
IMAGE_SHAPE = (128, 128, 3)
BOXES_PER_IMAGE = 2
CLASS_COUNT = 2


def create_batch():
    rng = np.random.RandomState(0)
    images = rng.normal(size=(BATCH_SIZE, *IMAGE_SHAPE)).astype("float32")
    top_left_corners = rng.uniform(0, 20, (BATCH_SIZE, BOXES_PER_IMAGE, 2))
    bottom_right_corners = rng.uniform(90, 128, (BATCH_SIZE, BOXES_PER_IMAGE, 2))
    boxes = np.concatenate([top_left_corners, bottom_right_corners], axis=-1, dtype="float32")
    classes = rng.randint(-1, CLASS_COUNT, (BATCH_SIZE, BOXES_PER_IMAGE)).astype("float32")  # -1 marks padding.
    return images, {"boxes": boxes, "classes": classes}


def build_model():
    keras.utils.set_random_seed(0)
    backbone = keras_cv.models.YOLOV8Backbone(
        stackwise_channels=[8, 8, 8, 8], stackwise_depth=[1, 1, 1, 1], include_rescaling=False, input_shape=IMAGE_SHAPE
    )
    model = keras_cv.models.YOLOV8Detector(backbone, num_classes=CLASS_COUNT, bounding_box_format="xyxy", fpn_depth=1)
    # A trainable BatchNormalization layer would normalize each micro-batch separately.
    for layer in model.submodules:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = False
    model.compile(optimizer=keras.optimizers.SGD(0.001), box_loss="ciou", classification_loss="binary_crossentropy")
    return model


def flatten_weights(model):
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def train_model(micro_batch_size):
    """Train a new model, and return the change in its flattened weights and the loss of each epoch."""
    images, targets = create_batch()
    model = build_model()
    initial_weights = flatten_weights(model)
    split_batches(model, micro_batch_size)
    history = model.fit(images, targets, batch_size=BATCH_SIZE, epochs=2, shuffle=False, verbose=0).history
    return flatten_weights(model) - initial_weights, history["loss"]


def main():
    full_batch_change, full_batch_losses = train_model(micro_batch_size=None)
    split_change, split_losses = train_model(micro_batch_size=2)

    max_change = np.abs(full_batch_change).max()
    max_error = np.abs(split_change - full_batch_change).max()
    print(f"The weights changed by up to {max_change:.1e}, and differ by {max_error:.1e}")
    assert max_error < 1e-5 < max_change
    assert np.allclose(split_losses, full_batch_losses, rtol=1e-5)


if __name__ == "__main__":
    main()
