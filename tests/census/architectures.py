"""Small, randomly initialized versions of real architectures, and the expected outcome of splitting each.

Each builder returns a model, the data arguments of `fit`, and the arguments of `compile` other than the optimizer.
The data comes from NumPy's global generator, which the test seeds.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

import keras
import keras_hub
import numpy as np
from keras import applications
from keras_hub import models

BATCH_SIZE = 7
MICRO_BATCH_SIZE = 3
STEP_COUNT = 2
SAMPLE_COUNT = BATCH_SIZE * STEP_COUNT

CLASS_COUNT = 3
VOCABULARY_SIZE = 32
SEQUENCE_LENGTH = 8
IMAGE_SHAPE = (32, 32, 3)

LAYER_CONFIG = {"num_layers": 2, "hidden_dim": 16, "intermediate_dim": 32}
TEXT_CONFIG = {**LAYER_CONFIG, "vocabulary_size": VOCABULARY_SIZE}
MULTI_HEAD_CONFIG = {**TEXT_CONFIG, "num_heads": 2, "dropout": 0.0}
GROUPED_QUERY_CONFIG = {**TEXT_CONFIG, "num_query_heads": 4, "num_key_value_heads": 2, "dropout": 0.0}
EXPERT_CONFIG = {**GROUPED_QUERY_CONFIG, "num_experts": 4, "top_k": 2}


def create_floats(*sample_shape):
    return np.random.normal(size=(SAMPLE_COUNT, *sample_shape)).astype("float32")


def create_integers(limit, *sample_shape):
    return np.random.randint(limit, size=(SAMPLE_COUNT, *sample_shape), dtype="int32")


def create_padding_mask(max_length):
    lengths = 1 + create_integers(max_length, 1)
    return (np.arange(max_length) < lengths).astype("int32")


def create_text_inputs(model):
    """Create padded sequences of different lengths for each text input of `model`."""
    inputs = {}
    for prefix in ("", "encoder_", "decoder_"):
        padding_mask = create_padding_mask(SEQUENCE_LENGTH)
        inputs[f"{prefix}padding_mask"] = padding_mask
        inputs[f"{prefix}token_ids"] = (1 + create_integers(VOCABULARY_SIZE - 1, SEQUENCE_LENGTH)) * padding_mask
        inputs[f"{prefix}segment_ids"] = create_integers(2, SEQUENCE_LENGTH) * padding_mask
    return {name: array for name, array in inputs.items() if name in model.input}


def freeze_batch_normalization(model, images):
    """Freeze each BatchNormalization layer at the statistics of `images`.

    With the initial moving statistics, the activations of a deep model vanish, and only its last bias trains.
    """
    layers = [layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.BatchNormalization)]
    if not layers:
        return
    for layer in layers:
        layer.momentum = 0.0
        # Rounding can flip a ReLU whose input is near 0, which changes the gradient by far more than 1e-5.
        layer.beta.assign(np.full(layer.beta.shape, 2.0))
    model(images, training=True)
    for layer in layers:
        layer.trainable = False


def add_regression_targets(model, inputs):
    """Return the result of a builder for a model without a default loss."""
    outputs = model(keras.tree.map_structure(lambda array: array[:1], inputs))
    targets = keras.tree.map_structure(lambda output: create_floats(*output.shape[1:]), outputs)
    return model, {"x": inputs, "y": targets}, {"loss": keras.tree.map_structure(lambda _: "mse", outputs)}


def build_application(constructor, image_size=32, pixel_scale=1.0, **options):
    """`pixel_scale` is 255 for a model that rescales its input."""
    image_shape = (image_size, image_size, 3)
    model = constructor(
        weights=None, input_shape=image_shape, classes=CLASS_COUNT, classifier_activation=None, **options
    )
    # Not every constructor has arguments for dropout and stochastic depth.
    for layer in model.layers:
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
        # ConvNeXt scales each block by 1e-6 initially, which leaves its weights unchanged.
        if layer.name.endswith("_layer_scale"):
            layer.gamma.assign(np.ones(layer.gamma.shape))
    images = create_floats(*image_shape) * pixel_scale
    freeze_batch_normalization(model, images)
    # A loss on probabilities clips them, which zeroes the gradient of a saturated sample.
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return model, {"x": images, "y": create_integers(CLASS_COUNT)}, {"loss": loss}


def build_text_classifier(task_class, config=MULTI_HEAD_CONFIG, **options):
    backbone = task_class.backbone_cls(**config, **options)
    model = task_class(backbone, num_classes=CLASS_COUNT, preprocessor=None, dropout=0.0)
    return model, {"x": create_text_inputs(model), "y": create_integers(CLASS_COUNT)}, {}


def build_masked_lm(task_class, **options):
    model = task_class(task_class.backbone_cls(**MULTI_HEAD_CONFIG, **options), preprocessor=None)
    inputs = create_text_inputs(model)
    inputs["mask_positions"] = create_integers(SEQUENCE_LENGTH, 3) % inputs["padding_mask"].sum(axis=1, keepdims=True)
    sample_weight = create_padding_mask(3).astype("float32")
    return model, {"x": inputs, "y": create_integers(VOCABULARY_SIZE, 3), "sample_weight": sample_weight}, {}


def build_language_model(task_class, config=MULTI_HEAD_CONFIG, **options):
    """Build a causal or a sequence-to-sequence model, with the labels and sample weights of its preprocessor."""
    model = task_class(backbone=task_class.backbone_cls(**config, **options), preprocessor=None)
    inputs = create_text_inputs(model)
    prefix = "decoder_" if "decoder_token_ids" in inputs else ""
    labels = np.roll(inputs[f"{prefix}token_ids"], -1, axis=1)
    return model, {"x": inputs, "y": labels, "sample_weight": inputs[f"{prefix}padding_mask"].astype("float32")}, {}


def build_gemma_with_lora(quantization_mode=None):
    model, data, compile_options = build_language_model(models.GemmaCausalLM, GROUPED_QUERY_CONFIG, head_dim=4)
    if quantization_mode:
        model.quantize(quantization_mode)
    model.backbone.enable_lora(rank=2)
    return model, data, compile_options


def build_t5():
    """Its two relative attention biases have the same path, so on torch `zero_grad` clears only one gradient."""
    model, data, compile_options = build_language_model(models.T5Seq2SeqLM)
    # The initial embeddings are all close to 1, so attention has almost no effect, and its errors would go unnoticed.
    embeddings = model.backbone.token_embedding.embeddings
    embeddings.assign(np.random.normal(size=embeddings.shape))
    return model, data, compile_options


def build_text_backbone(backbone_class, **config):
    model = backbone_class(**config)
    return add_regression_targets(model, create_text_inputs(model))


def build_whisper():
    model = models.WhisperBackbone(**MULTI_HEAD_CONFIG, num_mels=8, max_encoder_sequence_length=12)
    features = create_floats(12, 8) * create_padding_mask(12)[..., None].astype("float32")
    return add_regression_targets(model, {**create_text_inputs(model), "encoder_features": features})


def build_image_classifier(task_class, **config):
    backbone = task_class.backbone_cls(image_shape=IMAGE_SHAPE, **config)
    model = task_class(backbone, num_classes=CLASS_COUNT, preprocessor=None)
    return model, {"x": create_floats(*IMAGE_SHAPE), "y": create_integers(CLASS_COUNT)}, {}


def build_dinov2():
    model = models.DINOV2Backbone(
        **LAYER_CONFIG,
        patch_size=8,
        num_heads=2,
        num_register_tokens=2,
        image_shape=IMAGE_SHAPE,
        position_embedding_shape=(48, 48, 3),
    )
    masks = create_integers(2, 16).astype(bool)
    return add_regression_targets(model, {"images": create_floats(*IMAGE_SHAPE), "masks": masks})


def build_sam():
    image_encoder = models.ViTDetBackbone(
        hidden_size=16,
        num_layers=2,
        intermediate_dim=32,
        num_heads=2,
        global_attention_layer_indices=[1],
        patch_size=8,
        num_output_channels=8,
        window_size=2,
        image_shape=IMAGE_SHAPE,
    )
    prompt_encoder = keras_hub.layers.SAMPromptEncoder(
        hidden_size=8, image_embedding_size=(4, 4), input_image_size=IMAGE_SHAPE[:2]
    )
    mask_decoder = keras_hub.layers.SAMMaskDecoder(
        hidden_size=8, num_layers=2, intermediate_dim=16, num_heads=2, embedding_dim=8, iou_head_hidden_dim=8
    )
    segmenter = models.SAMImageSegmenter(models.SAMBackbone(image_encoder, prompt_encoder, mask_decoder))
    inputs = {
        "images": create_floats(*IMAGE_SHAPE),
        "points": create_integers(32, 3, 2).astype("float32"),
        # The label -1 marks a padding point.
        "labels": np.where(create_padding_mask(3), create_integers(2, 3), -1).astype("float32"),
        "boxes": np.sort(create_integers(32, 1, 2, 2), axis=2).astype("float32"),
        "masks": create_floats(1, 16, 16, 1),
    }
    # SAMImageSegmenter.fit raises NotImplementedError, so its graph trains as a plain functional model.
    return add_regression_targets(keras.Model(segmenter.input, segmenter.output), inputs)


def build_resnet_encoder():
    return models.ResNetBackbone(
        input_conv_filters=[64],
        input_conv_kernel_sizes=[3],
        stackwise_num_filters=[64, 8, 8],
        stackwise_num_blocks=[1, 1, 1],
        stackwise_num_strides=[1, 2, 2],
        block_type="basic_block",
    )


def build_retinanet():
    backbone = models.RetinaNetBackbone(
        build_resnet_encoder(), min_level=3, max_level=4, use_p5=True, image_shape=IMAGE_SHAPE
    )
    model = models.RetinaNetObjectDetector(backbone, CLASS_COUNT, pre_logits_num_conv_layers=1, preprocessor=None)
    images = create_floats(*IMAGE_SHAPE)
    freeze_batch_normalization(model, images)
    corners = create_integers(8, 3, 2)
    boxes = np.concatenate([corners, corners + 18 + create_integers(7, 3, 2)], axis=-1)
    # Images have different numbers of boxes, padded with -1.
    padding_mask = create_padding_mask(3)
    targets = {
        "boxes": np.where(padding_mask[..., None], boxes, -1).astype("float32"),
        "labels": np.where(padding_mask, create_integers(CLASS_COUNT, 3), -1).astype("float32"),
    }
    return model, {"x": images, "y": targets}, {}


def build_deeplab_v3():
    backbone = models.DeepLabV3Backbone(
        build_resnet_encoder(),
        spatial_pyramid_pooling_key="P4",
        low_level_feature_key="P2",
        upsampling_size=4,
        dilation_rates=[1, 2],
        projection_filters=8,
        image_shape=IMAGE_SHAPE,
    )
    model = models.DeepLabV3ImageSegmenter(backbone, CLASS_COUNT, preprocessor=None)
    images = create_floats(*IMAGE_SHAPE)
    freeze_batch_normalization(model, images)
    targets = np.eye(CLASS_COUNT, dtype="float32")[create_integers(CLASS_COUNT, *IMAGE_SHAPE[:2])]
    return model, {"x": images, "y": targets}, {}


def build_contrastive_model(backbone_class, vision_encoder_class, text_encoder_class, **options):
    """Both outputs are matrices of the similarities between all images and all texts of a batch."""
    vision_encoder = vision_encoder_class(**LAYER_CONFIG, num_heads=2, patch_size=8, image_shape=IMAGE_SHAPE)
    text_encoder = text_encoder_class(**TEXT_CONFIG, num_heads=2, embedding_dim=16, max_sequence_length=SEQUENCE_LENGTH)
    model = backbone_class(vision_encoder, text_encoder, **options)
    inputs = {**create_text_inputs(model), "images": create_floats(*IMAGE_SHAPE)}
    targets = np.tile(np.eye(BATCH_SIZE, dtype="float32"), (STEP_COUNT, 1))
    # Keras matches a dict of losses with the names of the output layers, and both outputs come from one layer.
    return model, {"x": inputs, "y": dict.fromkeys(model.output, targets)}, {"loss": "mse"}


@dataclasses.dataclass(frozen=True)
class Architecture:
    """One model of the census.

    Attributes:
        name: The test ID.
        needs_segments: Whether a layer needs the full batch.
        build: The builder, without arguments.
        learning_rate: The learning rate of SGD. The updates must far exceed the tolerance, but large ones amplify
            rounding: at 0.05, changing SAM's initial weights by 1 ulp changes the result of plain `fit` by 1e-4.
    """

    name: str
    build: Callable
    learning_rate: float = 0.05
    needs_segments: bool = False


ARCHITECTURES = [
    Architecture("ResNet50", partial(build_application, applications.ResNet50), learning_rate=0.0003),
    Architecture("ResNet50V2", partial(build_application, applications.ResNet50V2), learning_rate=0.0005),
    Architecture(
        "EfficientNetB0",
        partial(build_application, applications.EfficientNetB0, pixel_scale=255),
        learning_rate=0.0001,
    ),
    Architecture(
        "EfficientNetV2B0",
        partial(build_application, applications.EfficientNetV2B0, pixel_scale=255),
        learning_rate=0.0001,
    ),
    Architecture("MobileNetV2", partial(build_application, applications.MobileNetV2, alpha=0.35), learning_rate=0.0001),
    Architecture(
        "MobileNetV3Small",
        partial(build_application, applications.MobileNetV3Small, pixel_scale=255),
        learning_rate=0.0002,
    ),
    Architecture("DenseNet121", partial(build_application, applications.DenseNet121), learning_rate=0.0003),
    Architecture(
        "ConvNeXtTiny",
        partial(build_application, applications.ConvNeXtTiny, pixel_scale=255),
        learning_rate=0.001,
    ),
    Architecture("VGG16", partial(build_application, applications.VGG16, pixel_scale=255), learning_rate=0.02),
    Architecture("Xception", partial(build_application, applications.Xception, image_size=71), learning_rate=0.0005),
    Architecture("BERT", partial(build_text_classifier, models.BertTextClassifier)),
    Architecture(
        "DeBERTaV3",
        partial(build_text_classifier, models.DebertaV3TextClassifier, max_sequence_length=16, bucket_size=8),
    ),
    Architecture("DistilBERT", partial(build_text_classifier, models.DistilBertTextClassifier)),
    Architecture("FNet", partial(build_text_classifier, models.FNetTextClassifier, TEXT_CONFIG, dropout=0.0)),
    Architecture("RoBERTa", partial(build_masked_lm, models.RobertaMaskedLM)),
    Architecture("ALBERT", partial(build_masked_lm, models.AlbertMaskedLM, embedding_dim=8)),
    Architecture(
        "ELECTRA",
        partial(
            build_text_backbone,
            models.ElectraBackbone,
            **LAYER_CONFIG,
            vocab_size=VOCABULARY_SIZE,
            num_heads=2,
            embedding_dim=8,
            dropout=0.0,
        ),
    ),
    Architecture("GPT2", partial(build_language_model, models.GPT2CausalLM)),
    Architecture("BLOOM", partial(build_language_model, models.BloomCausalLM)),
    Architecture("Falcon", partial(build_language_model, models.FalconCausalLM, TEXT_CONFIG, num_attention_heads=2)),
    Architecture("Llama", partial(build_language_model, models.LlamaCausalLM, GROUPED_QUERY_CONFIG)),
    Architecture(
        "Mistral",
        partial(build_language_model, models.MistralCausalLM, GROUPED_QUERY_CONFIG, sliding_window=4),
    ),
    Architecture("Qwen", partial(build_language_model, models.QwenCausalLM, GROUPED_QUERY_CONFIG)),
    Architecture("Phi3", partial(build_language_model, models.Phi3CausalLM, GROUPED_QUERY_CONFIG)),
    Architecture("Gemma-LoRA", build_gemma_with_lora),
    Architecture("Gemma-int8-LoRA", partial(build_gemma_with_lora, "int8")),
    Architecture("GPT-OSS", partial(build_language_model, models.GptOssCausalLM, EXPERT_CONFIG, sliding_window=4)),
    Architecture("BART", partial(build_language_model, models.BartSeq2SeqLM), learning_rate=0.5),
    Architecture("T5", build_t5),
    Architecture("Whisper", build_whisper),
    Architecture(
        "ViT",
        partial(
            build_image_classifier,
            models.ViTImageClassifier,
            patch_size=8,
            num_layers=2,
            num_heads=2,
            hidden_dim=16,
            mlp_dim=32,
        ),
    ),
    Architecture(
        "Swin",
        partial(
            build_image_classifier,
            models.SwinTransformerImageClassifier,
            embed_dim=8,
            depths=(2, 2),
            num_heads=(2, 2),
            window_size=2,
            drop_path=0.0,
        ),
    ),
    Architecture("DINOv2", build_dinov2),
    Architecture("SAM", build_sam, learning_rate=0.01),
    Architecture("RetinaNet", build_retinanet, learning_rate=0.0001),
    Architecture("DeepLabV3", build_deeplab_v3, learning_rate=0.0001),
    Architecture("Mixtral", partial(build_language_model, models.MixtralCausalLM, EXPERT_CONFIG), needs_segments=True),
    Architecture(
        "Qwen-MoE",
        partial(
            build_language_model,
            models.QwenMoeCausalLM,
            EXPERT_CONFIG,
            moe_intermediate_dim=8,
            shared_expert_intermediate_dim=16,
        ),
        needs_segments=True,
    ),
    Architecture(
        "Qwen3-MoE",
        partial(build_language_model, models.Qwen3MoeCausalLM, EXPERT_CONFIG, moe_intermediate_dim=8, head_dim=4),
        needs_segments=True,
    ),
    Architecture(
        "CLIP",
        partial(
            build_contrastive_model,
            models.CLIPBackbone,
            models.CLIPVisionEncoder,
            models.CLIPTextEncoder,
            projection_dim=8,
        ),
        learning_rate=0.001,
        needs_segments=True,
    ),
    Architecture(
        "SigLIP",
        partial(build_contrastive_model, models.SigLIPBackbone, models.SigLIPVisionEncoder, models.SigLIPTextEncoder),
        needs_segments=True,
    ),
    Architecture("XLNet", partial(build_text_backbone, models.XLNetBackbone, **MULTI_HEAD_CONFIG), needs_segments=True),
]
