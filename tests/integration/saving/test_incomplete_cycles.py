"""Restoring an incomplete accumulation cycle either restores all of its state or raises."""

import copy
import pickle

import formats
import loops
import numpy as np
import pytest
import reference
from formats import SAMPLES_BEFORE_SAVE, X, Y
from models import build_reference_model, fit_model
from reference import assert_close, assert_identical
from stack import (
    IS_EAGER,
    IS_KERAS3,
    IS_OPTIMIZER_V2,
    IS_OPTIMIZER_V3,
    TF_VERSION,
    keras,
    requires_feature,
    tf,
    to_numpy,
    v1,
)
from stored_files import get_stored_path

from accumshim import AdamAccumulate, accumulate, adopt_checkpoint


def test_cycle_of_unequal_micro_batches_resumes_in_every_format(tmp_path):
    create_optimizer = formats.OPTIMIZER_FACTORIES["adam"]
    model = build_reference_model(create_optimizer())
    fit_model(model, X[:9], Y[:9], 8)  # micro-batches of 8 and 1 samples
    reference_optimizer = reference.Adam(reference.create_initial_weights(), 0.02)
    expected_weights = reference.train_on_batches(reference_optimizer, X[:16], Y[:16], 16)

    for file_name in formats.FORMATS:
        path = str(tmp_path / file_name)
        formats.save_model(model, path)
        loaded_model = formats.load_model(path, create_optimizer)
        weights = fit_model(loaded_model, X[9:16], Y[9:16], 4)  # micro-batches of 4 and 3 samples
        assert_close(weights, expected_weights)


class SessionModel:
    """Two initialized scalar weights in the default TF1 graph, whose gradient is the fed value."""

    def __init__(self, accum_iters, trainable_count=2, variable_scope=""):
        self.weights = [v1.get_variable(name, initializer=0.0, use_resource=True) for name in "ab"]
        self.gradient = v1.placeholder("float32", ())
        self.optimizer = accumulate(v1.train.GradientDescentOptimizer(1.0), accum_iters)
        with v1.variable_scope(variable_scope):
            loss = self.gradient * sum(self.weights)
            self.train_op = self.optimizer.minimize(loss, var_list=self.weights[:trainable_count])
        self.saver = v1.train.Saver()
        v1.get_default_session().run(v1.global_variables_initializer())


def write_saver_checkpoint(directory, gradients, **model_options):
    """Run one step for each of `gradients` with `accum_iters=3`, save, and return the checkpoint's path."""
    with loops.open_session() as session:
        model = SessionModel(accum_iters=3, **model_options)
        for gradient in gradients:
            session.run(model.train_op, {model.gradient: gradient})
        return model.saver.save(session, str(directory / "model"), write_meta_graph=False)


@requires_feature(tf, "tf.train.Saver")
class TestSaver:
    def test_restoring_pending_gradients_into_graph_without_buffers_raises(self, tmp_path):
        path = write_saver_checkpoint(tmp_path, [1.0, 2.0])
        with loops.open_session() as session:
            model = SessionModel(accum_iters=1)
            with pytest.raises(ValueError, match="2 pending micro-batches.*accum_iters=2 or more"):
                model.saver.restore(session, path)
            with pytest.raises(ValueError, match="2 pending micro-batches.*accum_iters=2 or more"):
                adopt_checkpoint(path, model.optimizer)

            # Restoring only the model's weights is valid, because they are not state of the cycle.
            v1.train.Saver(model.weights).restore(session, path)

    @pytest.mark.parametrize(
        "model_options",
        [{"trainable_count": 1}, {"variable_scope": "optimize"}],
        ids=["fewer-variables", "different-variable-scope"],
    )
    def test_adopt_checkpoint_without_all_pending_gradients_raises(self, model_options, tmp_path):
        path = write_saver_checkpoint(tmp_path, [1.0, 2.0], **model_options)
        original_files = sorted(tmp_path.iterdir())

        with loops.open_session(), pytest.raises(ValueError, match=r"accumshim_sum` would not be restored.*flush\(\)"):
            adopt_checkpoint(path, SessionModel(accum_iters=3).optimizer)

        assert sorted(tmp_path.iterdir()) == original_files

    def test_adopt_checkpoint_between_cycles_adds_missing_buffers(self, tmp_path):
        path = write_saver_checkpoint(tmp_path, [1.0, 2.0, 9.0], trainable_count=1)
        with loops.open_session() as session:
            model = SessionModel(accum_iters=3)
            model.saver.restore(session, adopt_checkpoint(path, model.optimizer))
            for _ in range(3):
                session.run(model.train_op, {model.gradient: 1.0})
            assert_close(session.run(model.weights), [-5.0, -1.0])

    def test_var_list_with_pending_count_but_no_gradient_buffers_raises(self, tmp_path):
        path = write_saver_checkpoint(tmp_path, [1.0, 2.0])
        with loops.open_session() as session:
            model = SessionModel(accum_iters=3)
            saver = v1.train.Saver([variable for variable in v1.global_variables() if "sum" not in variable.name])
            with pytest.raises(ValueError, match="var_list"):
                saver.restore(session, path)
            assert model.optimizer.pending == 0


def create_optimizer_v2_sgd(*args):
    optimizers_module = keras.optimizers.legacy if IS_OPTIMIZER_V3 else keras.optimizers
    return optimizers_module.SGD(*args)


def build_momentum_model(layer, input_shape, input_dtype="float32"):
    model = keras.Sequential([keras.layers.InputLayer(input_shape=input_shape, dtype=input_dtype), layer])
    model.set_weights([np.random.RandomState(0).normal(size=weight.shape) for weight in model.get_weights()])
    model.compile(accumulate(create_optimizer_v2_sgd(0.1, 0.9), 4), "mse")
    return model


def build_float16_model():
    return build_momentum_model(keras.layers.Dense(2, dtype="float16"), (3,))


parametrize_is_target_trained = pytest.mark.parametrize(
    "is_target_trained", [False, True], ids=["untrained-target", "trained-target"]
)


@requires_feature(tf and IS_EAGER and not IS_KERAS3 and TF_VERSION >= (2, 2), "SavedModel with an OptimizerV2")
class TestSavedModel:
    def assert_resumes(self, build_model, x, y, directory, is_target_trained):
        """Assert that a second model resumes from the variables of a SavedModel, and that `load_model` opens it."""
        model = build_model()
        target_model = build_model()
        fit_model(model, x[:SAMPLES_BEFORE_SAVE], y[:SAMPLES_BEFORE_SAVE], 2)
        model.save(str(directory), save_format="tf")
        if is_target_trained:
            fit_model(target_model, x[-6:], y[-6:], 2)

        target_model.load_weights(str(directory / "variables" / "variables"))

        resumed_weights = fit_model(target_model, x[SAMPLES_BEFORE_SAVE:], y[SAMPLES_BEFORE_SAVE:], 2)
        uninterrupted_weights = fit_model(model, x[SAMPLES_BEFORE_SAVE:], y[SAMPLES_BEFORE_SAVE:], 2)
        assert_identical(resumed_weights, uninterrupted_weights)

        custom_objects = {type(layer).__name__: type(layer) for layer in model.layers}
        assert keras.models.load_model(str(directory), custom_objects).optimizer.accum_iters == 4

    @parametrize_is_target_trained
    def test_float16_gradients_are_restored(self, is_target_trained, tmp_path):
        self.assert_resumes(build_float16_model, X, Y, tmp_path, is_target_trained)

    @parametrize_is_target_trained
    def test_embedding_rows_with_zero_gradient_are_restored(self, is_target_trained, tmp_path):
        """Row 0 gains momentum in the first cycle. In the second, it occurs only before the save, with gradient 0."""

        class ScaledEmbedding(keras.layers.Embedding):
            def call(self, inputs):
                return super().call(inputs[:, 0]) * tf.cast(inputs[:, 1:], "float32")

        def build_model():
            return build_momentum_model(ScaledEmbedding(3, 2), (2,), "int32")

        ids_and_scales = np.array([[0, 1]] * 8 + [[0, 0]] * 4 + [[1, 1]] * 14 + [[2, 1]] * 6)
        self.assert_resumes(build_model, ids_and_scales, Y, tmp_path, is_target_trained)

    @requires_feature(TF_VERSION >= (2, 3), "optimizer for complex variables")
    def test_complex_gradients_are_restored(self, tmp_path):
        def create_module():
            module = tf.Module()
            module.weight = tf.Variable(np.zeros(1, "complex64"))
            module.optimizer = accumulate(create_optimizer_v2_sgd(0.5), 2)
            return module

        saved_module = create_module()
        target_module = create_module()
        saved_module.optimizer.apply_gradients([(tf.constant([1 + 2j], "complex64"), saved_module.weight)])
        tf.saved_model.save(saved_module, str(tmp_path))

        checkpoint = tf.train.Checkpoint(weight=target_module.weight, optimizer=target_module.optimizer)
        checkpoint.restore(str(tmp_path / "variables" / "variables")).expect_partial()
        target_module.optimizer.apply_gradients([(tf.constant([3 + 4j], "complex64"), target_module.weight)])

        assert target_module.weight.numpy().tolist() == [-1 - 1.5j]

    @requires_feature(IS_OPTIMIZER_V2, "stored SavedModel")
    def test_format_2_file_without_float16_gradients_raises_until_discard(self):
        model = build_float16_model()
        model.load_weights(get_stored_path("float16", "saved-model-variables", 2))
        with pytest.raises(ValueError, match=r"2 pending micro-batches.*discard\(\)"):
            model.train_on_batch(X, Y)

        model.optimizer.discard()
        model.train_on_batch(X, Y)
        assert model.optimizer.pending == 1


@requires_feature(IS_OPTIMIZER_V2 and IS_EAGER, "gradients that are saved as slots of the model's variables")
def test_checkpoint_of_optimizer_without_its_model_raises(tmp_path):
    model = build_reference_model(AdamAccumulate(0.02, accum_iters=4))
    target_model = build_reference_model(AdamAccumulate(0.02, accum_iters=4))
    fit_model(model, X[:4], Y[:4], 2)
    path = tf.train.Checkpoint(optimizer=model.optimizer).write(str(tmp_path / "checkpoint"))

    tf.train.Checkpoint(optimizer=target_model.optimizer).restore(path)

    with pytest.raises(ValueError, match="2 pending micro-batches.*lacks the model"):
        target_model.train_on_batch(X, Y)


class TestCopiedOptimizer:
    @pytest.fixture
    def model(self):
        """A new model with the weights and a copy of the optimizer of a model that stopped in its second cycle."""
        original_model = build_reference_model(AdamAccumulate(0.02, accum_iters=4))
        weights = fit_model(original_model, X[:SAMPLES_BEFORE_SAVE], Y[:SAMPLES_BEFORE_SAVE], 2)
        model = build_reference_model(copy.deepcopy(original_model.optimizer))
        model.set_weights(weights)
        return model

    def compute_expected_weights(self, second_batch):
        """Return the weights after one update on the first 8 samples and one on the slice `second_batch`."""
        reference_optimizer = reference.Adam(reference.create_initial_weights(), 0.02)
        for batch in (slice(8), second_batch):
            reference.train_on_batches(reference_optimizer, X[batch], Y[batch], len(X))
        return reference_optimizer.weights

    def test_copy_resumes_cycle(self, model):
        assert model.optimizer.pending == 2
        assert to_numpy(model.optimizer.iterations) == 1
        assert_close(fit_model(model, X[12:16], Y[12:16], 2), self.compute_expected_weights(slice(8, 16)))

    def test_accum_iters_set_before_first_step_is_preserved(self, model):
        model.optimizer.accum_iters = 6
        assert_close(fit_model(model, X[12:20], Y[12:20], 2), self.compute_expected_weights(slice(8, 20)))
        assert model.optimizer.accum_iters == 6

    @pytest.mark.parametrize("is_copied_again", [False, True])
    def test_discard_before_first_step_drops_cycle_and_keeps_moments(self, model, is_copied_again):
        model.optimizer.discard()
        if is_copied_again:
            model.compile(pickle.loads(pickle.dumps(model.optimizer)), "mse")

        assert model.optimizer.pending == 0
        assert_close(fit_model(model, X[12:20], Y[12:20], 2), self.compute_expected_weights(slice(12, 20)))

    def test_iterations_and_learning_rate_set_before_first_step_are_preserved(self, model):
        for variable, new_value in ((model.optimizer.iterations, 100), (model.optimizer.lr, 0.5)):
            if IS_KERAS3:
                variable.assign(new_value)
            else:
                keras.backend.set_value(variable, new_value)

        model.train_on_batch(X, Y)

        assert to_numpy(model.optimizer.iterations) == 100
        assert to_numpy(model.optimizer.lr) == 0.5
