"""The benchmark models, with their losses and random data.

Each function in `MODEL_BUILDERS` returns an uncompiled model, which has 10 outputs unless its docstring differs.
"""

import contextlib

import numpy as np
from framework import keras

layers = keras.layers

OUTPUT_COUNT = 10


@contextlib.contextmanager
def use_mixed_bfloat16():
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy("float32")


def build_layer_stack(input_shape, hidden_layers, dtype="float32"):
    """Build a functional model that applies `hidden_layers` in order, followed by the output layer."""
    inputs = keras.Input(input_shape, dtype=dtype)
    x = inputs
    for layer in hidden_layers:
        x = layer(x)
    return keras.Model(inputs, layers.Dense(OUTPUT_COUNT)(x))


def build_dense():
    """6.3M parameters."""
    return build_layer_stack((1024,), [layers.Dense(1024, activation="relu") for _ in range(6)])


def build_wide_dense():
    """75M parameters, in tensors so large that the C allocator returns them to the operating system when freed."""
    return build_layer_stack((3072,), [layers.Dense(3072, activation="relu") for _ in range(8)])


def build_embedding():
    """An embedding table of 100,000 rows and 64 columns."""
    return build_layer_stack((20,), [layers.Embedding(100000, 64), layers.Flatten()], dtype="int32")


def build_small_layers():
    return build_layer_stack((32,), [layers.Dense(32, activation="tanh") for _ in range(40)])


def build_convnet():
    hidden_layers = [
        layers.Conv2D(32, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(64, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(128, activation="relu"),
    ]
    return build_layer_stack((32, 32, 3), hidden_layers)


def build_wide_convnet():
    """Activations account for nearly all of this model's memory."""
    convolutions = [layers.Conv2D(64, 3, padding="same", activation="relu") for _ in range(4)]
    return build_layer_stack((96, 96, 1), [*convolutions, layers.GlobalAveragePooling2D()])


def apply_conv_batch_norm(x, filters, strides=1):
    x = layers.Conv2D(filters, 3, strides=strides, padding="same")(x)
    return layers.BatchNormalization()(x)


def apply_residual_block(x, filters, strides):
    residual = apply_conv_batch_norm(x, filters, strides)
    residual = layers.Activation("relu")(residual)
    residual = apply_conv_batch_norm(residual, filters)
    shortcut = x if strides == 1 else layers.Conv2D(filters, 1, strides=strides)(x)
    x = layers.Add()([shortcut, residual])
    return layers.Activation("relu")(x)


def build_resnet20():
    """ResNet-20 for 32 x 32 images."""
    inputs = keras.Input((32, 32, 3))
    x = apply_conv_batch_norm(inputs, 16)
    x = layers.Activation("relu")(x)
    for filters, first_strides in [(16, 1), (32, 2), (64, 2)]:
        for strides in (first_strides, 1, 1):
            x = apply_residual_block(x, filters, strides)
    x = layers.GlobalAveragePooling2D()(x)
    return keras.Model(inputs, layers.Dense(OUTPUT_COUNT)(x))


def build_resnet50():
    """ResNet-50 for 160 x 160 images, in bfloat16. Intended for a GPU."""
    with use_mixed_bfloat16():
        return keras.applications.ResNet50(weights=None, input_shape=(160, 160, 3), classes=OUTPUT_COUNT)


def apply_feed_forward(x, width):
    x = layers.Dense(4 * width, activation="relu")(x)
    return layers.Dense(width)(x)


def build_transformer(width=128, depth=4, sequence_length=32):
    inputs = keras.Input((sequence_length,), dtype="int32")
    x = layers.Embedding(8000, width)(inputs)
    for _ in range(depth):
        attention_output = layers.MultiHeadAttention(num_heads=width // 64, key_dim=64)(x, x)
        x = layers.LayerNormalization()(x + attention_output)
        x = layers.LayerNormalization()(x + apply_feed_forward(x, width))
    x = layers.GlobalAveragePooling1D()(x)
    return keras.Model(inputs, layers.Dense(OUTPUT_COUNT)(x))


def build_short_transformer():
    """117M parameters and 16 tokens, so weights dominate the memory. A third of each block is attention weights."""
    return build_transformer(width=2048, depth=2, sequence_length=16)


def build_deep_transformer():
    """310M parameters in 387 tensors. Intended for a GPU."""
    return build_transformer(width=1024, depth=24, sequence_length=64)


def build_wide_transformer():
    """319M parameters in 99 tensors. Intended for a GPU."""
    return build_transformer(width=2048, depth=6, sequence_length=64)


def build_language_model():
    """12 blocks of width 768 on 512 tokens, in bfloat16, with 8,000 logits per token. Intended for a GPU."""
    with use_mixed_bfloat16():
        encoder = build_transformer(width=768, depth=12, sequence_length=512)
        token_features = encoder.layers[-3].output  # Before the pooling and output layers.
        return keras.Model(encoder.input, layers.Dense(8000)(token_features))


def build_plain_transformer(width=64, depth=2, sequence_length=192):
    """A transformer made of layers that standalone Keras also has. Attention scores dominate its memory."""
    inputs = keras.Input((sequence_length,), dtype="int32")
    x = layers.Embedding(2000, width)(inputs)
    for _ in range(depth):
        query = layers.Dense(width)(x)
        key = layers.Dense(width)(x)
        value = layers.Dense(width)(x)
        scores = layers.Dot(axes=2)([query, key])
        probabilities = layers.Activation("softmax")(scores)
        attention_output = layers.Dot(axes=(2, 1))([probabilities, value])
        x = layers.Add()([x, attention_output])
        x = layers.Add()([x, apply_feed_forward(x, width)])
    x = layers.GlobalAveragePooling1D()(x)
    return keras.Model(inputs, layers.Dense(OUTPUT_COUNT)(x))


def build_recommender():
    """An embedding table followed by dense layers of decreasing width."""
    dense_layers = [layers.Dense(width, activation="relu") for width in (2048, 1024, 512)]
    return build_layer_stack((26,), [layers.Embedding(50000, 32), layers.Flatten(), *dense_layers], dtype="int32")


def build_lstm():
    return build_layer_stack((20,), [layers.Embedding(10000, 128), layers.LSTM(256)], dtype="int32")


def build_long_lstm():
    return build_layer_stack((100,), [layers.Embedding(2000, 64), layers.LSTM(128)], dtype="int32")


def apply_unet_block(x, filters):
    for _ in range(2):
        x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
    return x


def build_unet(image_size=64):
    """Outputs one probability per pixel."""
    inputs = keras.Input((image_size, image_size, 1))
    x = inputs
    skip_connections = []
    for filters in (16, 32):
        x = apply_unet_block(x, filters)
        skip_connections.append(x)
        x = layers.MaxPooling2D()(x)
    x = apply_unet_block(x, 64)
    for filters in (32, 16):
        x = layers.UpSampling2D()(x)
        x = layers.Concatenate()([x, skip_connections.pop()])
        x = apply_unet_block(x, filters)
    return keras.Model(inputs, layers.Conv2D(1, 1, activation="sigmoid")(x))


def build_large_unet():
    """Outputs one probability per pixel."""
    return build_unet(image_size=128)


MODEL_BUILDERS = {
    "dense": build_dense,
    "wide_dense": build_wide_dense,
    "embedding": build_embedding,
    "small_layers": build_small_layers,
    "convnet": build_convnet,
    "wide_convnet": build_wide_convnet,
    "resnet": build_resnet20,
    "resnet50": build_resnet50,
    "transformer": build_transformer,
    "short_transformer": build_short_transformer,
    "deep_transformer": build_deep_transformer,
    "wide_transformer": build_wide_transformer,
    "language_model": build_language_model,
    "plain_transformer": build_plain_transformer,
    "recommender": build_recommender,
    "lstm": build_lstm,
    "long_lstm": build_long_lstm,
    "unet": build_unet,
    "large_unet": build_large_unet,
}


def compute_dice_loss(y_true, y_pred):
    """Compute the Dice loss over the full batch, which is not a mean of per-sample losses."""
    ops = getattr(keras, "ops", keras.backend)
    return 1 - 2 * ops.sum(y_true * y_pred) / ops.sum(y_true * y_true + y_pred * y_pred)


def predicts_tokens(model):
    return len(model.output_shape) == 3


def select_loss(model):
    if predicts_tokens(model):
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return "mse"


def create_data(model, sample_count):
    """Return reproducible random inputs and targets for `model` and the loss from `select_loss`."""
    rng = np.random.RandomState(0)
    input_shape = (sample_count, *model.input_shape[1:])
    embedding_layers = [layer for layer in model.layers if isinstance(layer, layers.Embedding)]
    if embedding_layers:
        x = rng.randint(0, embedding_layers[0].input_dim, input_shape, "int32")
    else:
        x = rng.normal(size=input_shape).astype("float32")
    if predicts_tokens(model):
        y = rng.randint(0, model.output_shape[-1], input_shape, "int32")
    else:
        y = rng.normal(size=(sample_count, *model.output_shape[1:])).astype("float32")
    return x, y
