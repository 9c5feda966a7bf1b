"""The models of `segments.py`. Each builder returns a compiled model and one batch."""

from collections import namedtuple

import numpy as np
from framework import IS_KERAS3, keras

layers = keras.layers
ops = keras.ops if IS_KERAS3 else keras.backend

# `hand_split` is None, or a builder of the same model with its head in a train step or loss, as users had to write it.
Case = namedtuple("Case", ["build", "split_options", "hand_split"])
MICRO_BATCH_SIZE = 4


def create_images(batch_size, side):
    return np.random.RandomState(0).uniform(0, 1, (batch_size, side, side, 3)).astype("float32")


def compile_model(model, loss):
    model.compile(keras.optimizers.SGD(1e-3), loss=loss)
    return model


def create_application_builder(name):
    def build_application(scale):
        model = getattr(keras.applications, name)(weights=None, input_shape=(128, 128, 3), classes=10)
        batch_size = 32 * scale
        labels = np.arange(batch_size) % 10
        return compile_model(model, "sparse_categorical_crossentropy"), create_images(batch_size, 128), labels

    return build_application


def build_unet(scale):
    def apply_block(features, channel_count):
        for _ in range(2):
            features = layers.Conv2D(channel_count, 3, padding="same", use_bias=False)(features)
            features = layers.ReLU()(layers.BatchNormalization()(features))
        return features

    features = inputs = keras.Input((96, 96, 3))
    skipped_features = []
    for channel_count in (16, 32, 64):
        features = apply_block(features, channel_count)
        skipped_features.append(features)
        features = layers.MaxPooling2D()(features)
    features = apply_block(features, 128)
    for skipped in reversed(skipped_features):
        features = apply_block(layers.Concatenate()([layers.UpSampling2D()(features), skipped]), skipped.shape[-1])
    model = keras.Model(inputs, layers.Conv2D(1, 1)(features))
    images = create_images(32 * scale, 96)
    return compile_model(model, "mse"), images, images[..., :1]


class ExpertBlock(layers.Layer):
    """A transformer block with four experts, a balancing loss, and a capacity for the tokens of the batch."""

    def __init__(self, width):
        super().__init__()
        self.attention_norm = layers.LayerNormalization()
        self.attention = layers.MultiHeadAttention(4, width // 4)
        self.expert_norm = layers.LayerNormalization()
        self.router = layers.Dense(4, activation="softmax")
        self.expansions = [layers.Dense(2 * width, activation="relu") for _ in range(4)]
        self.projections = [layers.Dense(width) for _ in range(4)]

    def call(self, tokens):
        normalized = self.attention_norm(tokens)
        tokens = tokens + self.attention(normalized, normalized)
        normalized = self.expert_norm(tokens)
        probabilities = ops.reshape(self.router(normalized), (-1, 4))
        selections = ops.one_hot(ops.argmax(probabilities, -1), 4)
        self.add_loss(0.04 * ops.sum(ops.mean(selections, 0) * ops.mean(probabilities, 0)))
        has_capacity = ops.cast(ops.cumsum(selections, 0) <= 1.25 / 4 * ops.sum(selections), "float32")
        gates = ops.reshape(probabilities * selections * has_capacity, (-1, tokens.shape[1], 4))
        for index, (expand, project) in enumerate(zip(self.expansions, self.projections)):
            tokens = tokens + gates[..., index : index + 1] * project(expand(normalized))
        return tokens


def build_experts(scale):
    inputs = keras.Input((64,), dtype="int32")
    tokens = layers.Embedding(256, 128)(inputs)
    for _ in range(12):
        tokens = ExpertBlock(128)(tokens)
    model = keras.Model(inputs, layers.Dense(256)(tokens))
    token_ids = np.random.RandomState(0).randint(0, 256, (32 * scale, 64)).astype("int32")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return compile_model(model, loss), token_ids, np.roll(token_ids, -1, 1)


def build_encoder():
    convolutions = [layers.Conv2D(32, 3, padding="same", activation="relu") for _ in range(6)]
    return keras.Sequential(
        [keras.Input((64, 64, 3)), *convolutions, layers.GlobalAveragePooling2D(), layers.Dense(64)]
    )


def compute_similarities(embeddings):
    return ops.dot(embeddings[:, :64], ops.transpose(embeddings[:, 64:]))


def build_two_towers(scale, is_hand_split=False):
    inputs = [keras.Input((64, 64, 3)), keras.Input((64, 64, 3))]
    outputs = layers.Concatenate()([build_encoder()(tensor) for tensor in inputs])
    crossentropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def compute_loss_with_head(labels, embeddings):
        return crossentropy(labels, compute_similarities(embeddings))

    if not is_hand_split:
        outputs = layers.Lambda(compute_similarities, output_shape=(None,))(outputs)
    model = compile_model(keras.Model(inputs, outputs), compute_loss_with_head if is_hand_split else crossentropy)
    images = create_images(64 * scale, 64)
    return model, [images, images[::-1].copy()], np.arange(len(images))


CASES = {
    "two_towers": Case(build_two_towers, {}, lambda scale: build_two_towers(scale, is_hand_split=True)),
    "experts": Case(build_experts, {}, None),
    "resnet50": Case(create_application_builder("ResNet50"), {"batch_norm": "full_batch"}, None),
    "efficientnet_b0": Case(create_application_builder("EfficientNetB0"), {"batch_norm": "full_batch"}, None),
    "mobilenet_v2": Case(create_application_builder("MobileNetV2"), {"batch_norm": "full_batch"}, None),
    "unet": Case(build_unet, {"batch_norm": "full_batch"}, None),
}
