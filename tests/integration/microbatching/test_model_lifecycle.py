"""Recompiling, saving and unsplitting a split model, and its behavior in callbacks and after errors."""

import pytest
import reference
from models import build_reference_model, fit_model, get_optimizer_state
from reference import assert_close, assert_identical
from splitting import (
    X,
    Y,
    assert_fit_raises,
    build_model,
    build_model_pair,
    create_lambda_layer,
    create_sgd,
    dice_loss,
    layers,
    parametrize_strategies,
    requires_splitting,
)
from stack import (
    FRAMEWORK,
    HAS_TRAIN_STEP,
    IS_KERAS3,
    IS_STANDALONE,
    KERAS_VERSION,
    TF_VERSION,
    keras,
    requires_feature,
    tf,
)

from accumshim import AdamAccumulate, split_batches

pytestmark = requires_splitting


def test_sequential_without_input_shape_matches_reference():
    model = keras.Sequential([layers.Dense(5, activation="tanh"), layers.Dense(2)])
    model.compile(create_sgd(), loss="mse")
    fit_model(split_batches(model, 4), X[:22], Y[:22], 11)

    model.compile(keras.optimizers.SGD(0.05), loss="mse")
    expected = reference.train_on_batches(reference.SGD(model.get_weights(), 0.05), X, Y, 11)
    assert_close(fit_model(split_batches(model, 3), X, Y, 11), expected)


def test_recompiled_model_stays_split():
    model = split_batches(build_reference_model(create_sgd()), 4)
    weights = fit_model(model, X, Y, 11)

    model.compile(keras.optimizers.SGD(0.05), loss="mse")
    expected = reference.train_on_batches(reference.SGD(weights, 0.05), X, Y, 11)
    assert_close(fit_model(model, X, Y, 11), expected)

    model.compile(AdamAccumulate(accum_iters=2), loss="mse")
    with pytest.raises(ValueError, match="already accumulates"):
        fit_model(model, X, Y, 11)


@pytest.mark.essential
def test_saved_model_does_not_reference_accumshim_and_resumes(tmp_path):
    path = tmp_path / ("model.keras" if IS_KERAS3 else "model.h5")
    model = split_batches(build_reference_model(create_sgd()), 4)
    fit_model(model, X, Y, 11)
    model.save(str(path))
    assert b"accumshim" not in path.read_bytes()

    loaded_model = keras.models.load_model(str(path))
    assert_identical(get_optimizer_state(loaded_model.optimizer), get_optimizer_state(model.optimizer))
    assert_close(fit_model(split_batches(loaded_model, 5), X, Y, 11), fit_model(model, X, Y, 11))


@requires_feature(tf and HAS_TRAIN_STEP, "SavedModel")
def test_exported_model_accepts_any_batch_size_and_sequence_length(tmp_path):
    class Tagger(keras.Model):
        def __init__(self):
            super().__init__()
            self.dropout = layers.Dropout(0.5)
            self.dense = layers.Dense(2)

        def call(self, x, training=False):
            return self.dense(self.dropout(x, training=training))

    sequences = X[:, None].repeat(2, 1)
    dataset = tf.data.Dataset.from_generator(
        lambda: [(sequences, sequences[..., :2])], ("float32", "float32"), ([None, None, 3], [None, None, 2])
    )
    model = Tagger()
    model.compile(create_sgd(), loss=dice_loss)
    split_batches(model, 4).fit(dataset, verbose=0)

    if IS_KERAS3:
        archive = keras.export.ExportArchive()
        archive.track(model)
        archive.add_endpoint("serve", model.__call__, [tf.TensorSpec([None, None, 3])])
        archive.write_out(str(tmp_path))
    else:
        model.save(str(tmp_path))
    loaded_model = tf.saved_model.load(str(tmp_path))

    [predictions] = loaded_model.signatures["serving_default"](tf.constant(X[None])).values()
    assert_close([predictions], [model(X[None])])
    kernel_path = getattr(model.dense.kernel, "path", model.dense.kernel.name)
    assert kernel_path.count(model.name) == 1
    assert b"accumshim" not in (tmp_path / "saved_model.pb").read_bytes()


def test_unsplitting_keeps_optimizer_state_and_allows_accumulating_optimizer():
    model = split_batches(build_reference_model(keras.optimizers.Adam(0.02)), 3)
    fit_model(model, X[:11], Y[:11], 11)
    assert model.micro_batch_size == 3

    assert split_batches(model, None).micro_batch_size is None
    attribute_modules = [str(getattr(value, "__module__", "")) for value in vars(model).values()]
    assert not [module for module in attribute_modules if "accumshim" in module]
    iterations = get_optimizer_state(model.optimizer)[0]
    assert iterations == 1
    if not IS_STANDALONE:  # The built-in update races with the backward pass there.
        expected = reference.train_on_batches(reference.Adam(reference.create_initial_weights(), 0.02), X, Y, 11)
        assert_close(fit_model(model, X[11:], Y[11:], 11), expected)

    model.compile(AdamAccumulate(accum_iters=2), loss="mse")
    fit_model(model, X[:3], Y[:3], 1)
    assert model.optimizer.pending == 1


def test_uncompiled_model_predicts_like_plain_model():
    plain_model = build_reference_model()
    split_model = split_batches(build_reference_model(), 4)
    assert_close([split_model.predict(X, 11, verbose=0)], [plain_model.predict(X, 11, verbose=0)])


@pytest.mark.essential
def test_split_batches_in_callback_applies_or_raises_if_unsupported():
    model = build_reference_model(create_sgd())
    micro_batch_sizes = [3, None, 2]
    callback = keras.callbacks.LambdaCallback(
        on_batch_end=lambda batch_index, logs: split_batches(model, micro_batch_sizes[batch_index])
    )

    fit_caches_train_function = IS_STANDALONE or TF_VERSION < (2, 4)
    if fit_caches_train_function:
        with pytest.raises(ValueError, match="between two calls of `fit`"):
            fit_model(model, X, Y, 11, callbacks=[callback])
    else:
        expected = reference.train_on_batches(reference.SGD(reference.create_initial_weights(), 0.1, 0.9), X, Y, 11)
        assert_close(fit_model(model, X, Y, 11, callbacks=[callback]), expected)


@requires_feature(HAS_TRAIN_STEP, "step that is traced during fit")
@pytest.mark.parametrize("exception_class", [AttributeError, KeyboardInterrupt])
def test_exception_in_weight_function_leaves_model_weights_unchanged(exception_class):
    def raise_exception(x, y):
        raise exception_class

    model = split_batches(build_reference_model(create_sgd()), 4, weight=raise_exception)
    for method in (model.fit, model.evaluate):
        with pytest.raises(exception_class):
            method(X, Y, verbose=0)
        assert_identical(model.get_weights(), reference.create_initial_weights())


@requires_feature(FRAMEWORK == "torch", "build that runs a real batch")
def test_building_does_not_run_the_full_batch():
    import torch

    batch_sizes = []

    class TorchModuleModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.linear = layers.TorchModuleWrapper(torch.nn.Linear(3, 2))

        def call(self, x):
            if x.untyped_storage().device.type != "meta":  # neither a meta tensor nor a fake one has values
                batch_sizes.append(len(x))
            return self.linear(x)

    model = TorchModuleModel()
    model.compile(create_sgd(), loss="mse", metrics=["mae"])
    fit_model(split_batches(model, 4), X, Y, 27)
    assert max(batch_sizes) == 4


@parametrize_strategies
@pytest.mark.parametrize(
    "compile_options",
    [{}, pytest.param({"run_eagerly": True}, marks=requires_feature(HAS_TRAIN_STEP, "run_eagerly"))],
    ids=["default", "eager"],
)
def test_micro_batches_are_balanced_and_within_micro_batch_size(loss, compile_options):
    observed_sizes = []

    def record_size(size):
        observed_sizes.append(size)
        return size

    def record_batch_size(x):
        if FRAMEWORK == "jax":
            import jax

            jax.debug.callback(lambda values: observed_sizes.append(len(values)), x)
            return x
        if FRAMEWORK == "torch":
            if x.untyped_storage().device.type != "meta":  # a trace has no values
                record_size(len(x))
            return x
        numpy_function = getattr(tf, "py_func", None) or tf.numpy_function
        size = numpy_function(record_size, [tf.shape(x)[0]], "int32")
        return x + 0 * tf.cast(tf.reshape(size, []), "float32")  # The data dependency keeps the op in the graph.

    x, y = reference.create_data(33)
    model = build_model(layers.Dense(2), create_lambda_layer(record_batch_size), loss=loss, **compile_options)
    split_batches(model, 16)
    for run_batch in (model.train_on_batch, model.test_on_batch, lambda x, y: model.predict_on_batch(x)):
        observed_sizes.clear()
        run_batch(x, y)
        assert max(observed_sizes) <= 16
        assert observed_sizes[-1] == 11  # 33 samples are split as 11 + 11 + 11, not as 16 + 16 + 1.


def build_sparse_input_model(loss="mse"):
    inputs = keras.Input((3,), sparse=True)
    model = keras.Model(inputs, layers.Dense(2)(inputs))
    model.compile(create_sgd(), loss=loss)
    return model


@requires_feature(tf and not (IS_STANDALONE and KERAS_VERSION >= (2, 3)), "sparse input")
@parametrize_strategies
def test_sparse_input_matches_plain_fit(loss):
    scipy_sparse = pytest.importorskip("scipy.sparse", reason="SciPy is not installed on this stack")
    plain_model, split_model = build_model_pair(lambda: build_sparse_input_model(loss))
    x = scipy_sparse.csr_matrix(X * (X > 0))
    assert_close(fit_model(split_model, x, Y, 11), fit_model(plain_model, x, Y, 11))


class TestValidation:
    def test_accumulating_optimizer_raises(self):
        assert_fit_raises(build_reference_model(AdamAccumulate(accum_iters=2)), "already accumulates")

    def test_fixed_batch_size_raises(self):
        inputs = keras.Input(batch_shape=(11, 3))
        assert_fit_raises(keras.Model(inputs, layers.Dense(2)(inputs)), "batch size is fixed")

    @requires_feature(IS_KERAS3 and KERAS_VERSION >= (3, 4), "float8 policy for a new layer")
    def test_float8_layer_raises(self):
        model = build_model(layers.Dense(2, dtype="float8_from_float32", name="quantized"))
        assert_fit_raises(model, "'quantized' computes its float8")

    @requires_feature(FRAMEWORK == "jax", "sparse input that cannot be sliced")
    def test_sparse_input_on_jax_raises(self):
        from scipy.sparse import csr_matrix

        assert_fit_raises(build_sparse_input_model(), "toarray", csr_matrix(X), Y)

    def test_invalid_arguments_raise_and_leave_model_unsplit(self):
        model = build_reference_model(create_sgd())
        for micro_batch_size in (0, -1, 2.5, "4", True):
            with pytest.raises(ValueError, match="micro_batch_size"):
                split_batches(model, micro_batch_size)
        with pytest.raises(TypeError, match="function of the micro-batch"):
            split_batches(model, 4, weight=3)
        with pytest.raises(TypeError, match="True or False"):
            split_batches(model, 4, exact="no")
        with pytest.raises(TypeError, match="Keras model"):
            split_batches("model", 4)
        assert not hasattr(model, "micro_batch_size")
