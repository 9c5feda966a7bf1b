"""Trains Matterport's Mask R-CNN with accumulation on synthetic squares: first the heads, then all layers.

Needs Keras 2.2 and the `mrcnn` package. `ci/test -e mask_rcnn` installs them and runs this script.
"""

import tempfile

import keras
import numpy as np
from mrcnn import config, utils
from mrcnn.model import MaskRCNN

from accumshim import SGDAccumulate

ACCUMULATION_STEPS = 2
IMAGE_SIZE = 64


class AccumulatingMaskRCNN(MaskRCNN):
    """The only change that accumulation needs.

    `MaskRCNN.compile` hard-codes SGD. Keras does not use the optimizer before the first batch, so it can be replaced.
    """

    def compile(self, learning_rate, momentum):
        super().compile(learning_rate, momentum)
        optimizer = SGDAccumulate(learning_rate, momentum, clipnorm=5.0, accum_iters=ACCUMULATION_STEPS)
        self.keras_model.optimizer = optimizer


class SquaresConfig(config.Config):
    NAME = "squares"
    BACKBONE = "resnet50"
    IMAGES_PER_GPU = 1
    NUM_CLASSES = 2
    IMAGE_MIN_DIM = IMAGE_SIZE
    IMAGE_MAX_DIM = IMAGE_SIZE
    RPN_ANCHOR_SCALES = (8, 16, 32, 48, 64)
    TRAIN_ROIS_PER_IMAGE = 8
    STEPS_PER_EPOCH = 2 * ACCUMULATION_STEPS
    VALIDATION_STEPS = 1


class SquaresDataset(utils.Dataset):
    def __init__(self):
        super().__init__()
        self.add_class("squares", 1, "square")
        for image_id in range(8):
            self.add_image("squares", image_id, path=None)
        self.prepare()

    def load_mask(self, image_id):
        mask = np.zeros((IMAGE_SIZE, IMAGE_SIZE, 1), bool)
        top = 4 * image_id
        mask[top : top + 24, 8:32] = True
        class_ids = np.array([1], np.int32)
        return mask, class_ids

    def load_image(self, image_id):
        mask, _ = self.load_mask(image_id)
        return np.repeat(mask, 3, axis=2).astype(np.uint8) * 200


class KernelUpdateRecorder(keras.callbacks.Callback):
    """Records for each batch whether the kernel of the layer `layer_name` changed."""

    def __init__(self, layer_name):
        super().__init__()
        self.layer_name = layer_name
        self.was_updated = []

    def get_kernel(self):
        return self.model.get_layer(self.layer_name).get_weights()[0]

    def on_batch_begin(self, batch, logs=None):
        self.previous_kernel = self.get_kernel()

    def on_batch_end(self, batch, logs=None):
        kernel = self.get_kernel()
        assert np.isfinite(kernel).all()
        self.was_updated.append(not np.array_equal(self.previous_kernel, kernel))


def train_and_check_updates(model, epoch, trainable_layers):
    head = KernelUpdateRecorder("fpn_p2")
    backbone = KernelUpdateRecorder("conv1")
    model.train(
        SquaresDataset(),
        SquaresDataset(),
        learning_rate=0.001,
        epochs=epoch,
        layers=trainable_layers,
        custom_callbacks=[head, backbone],
    )
    print(f"{trainable_layers}: head updated {head.was_updated}, backbone updated {backbone.was_updated}")
    assert head.was_updated == [False, True, False, True]
    if trainable_layers == "all":
        assert backbone.was_updated == head.was_updated
    else:
        assert backbone.was_updated == [False, False, False, False]


def main():
    with tempfile.TemporaryDirectory() as model_directory:
        model = AccumulatingMaskRCNN("training", SquaresConfig(), model_directory)
        train_and_check_updates(model, epoch=1, trainable_layers="heads")
        train_and_check_updates(model, epoch=2, trainable_layers="all")


if __name__ == "__main__":
    main()
