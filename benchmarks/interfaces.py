"""The training interfaces to benchmark: `fit`, `train_on_batch`, custom loops and TF1 sessions.

Each function in `INTERFACES` takes a model builder, a function from `contenders.CONTENDERS` and an optimizer name. It
returns a timer: a function that trains on `step_count` micro-batches and returns the elapsed seconds.
"""

import time

import contenders
import networks
from framework import EFFECTIVE_BATCH_SIZE, FRAMEWORK, IS_EAGER, IS_KERAS3, IS_STANDALONE, MICRO_BATCH_SIZE, keras, tf

import accumshim


class EpochTimer(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.start_time = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self.elapsed_seconds = time.perf_counter() - self.start_time


def create_fit_timer(model, batch_size):
    def time_steps(step_count):
        epoch_timer = EpochTimer()
        x, y = networks.create_data(model, step_count * MICRO_BATCH_SIZE)
        model.fit(x, y, batch_size=batch_size, shuffle=False, verbose=0, callbacks=[epoch_timer])
        return epoch_timer.elapsed_seconds

    return time_steps


def create_loop_timer(run_step):
    def time_steps(step_count):
        start_time = time.perf_counter()
        for _ in range(step_count):
            run_step()
        return time.perf_counter() - start_time

    return time_steps


def build_compiled_model(build_model, configure_contender, optimizer_name, **compile_options):
    model, optimizer = configure_contender(build_model(), optimizer_name)
    model.compile(optimizer, networks.select_loss(model), **compile_options)
    return model


def prepare_fit(build_model, configure_contender, optimizer_name, **compile_options):
    model = build_compiled_model(build_model, configure_contender, optimizer_name, **compile_options)
    return create_fit_timer(model, MICRO_BATCH_SIZE)


def prepare_jit_fit(build_model, configure_contender, optimizer_name):
    return prepare_fit(build_model, configure_contender, optimizer_name, jit_compile=True)


def prepare_dynamic_batch_fit(build_model, configure_contender, optimizer_name):
    """Run `fit` on a tf.data pipeline whose batch size is unknown at trace time, as with a partial last batch."""
    model = build_compiled_model(build_model, configure_contender, optimizer_name)
    dataset = tf.data.Dataset.from_tensor_slices(networks.create_data(model, MICRO_BATCH_SIZE + 1))
    dataset = dataset.batch(MICRO_BATCH_SIZE).take(1).cache().repeat()

    def time_steps(step_count):
        epoch_timer = EpochTimer()
        model.fit(dataset, steps_per_epoch=step_count, verbose=0, callbacks=[epoch_timer])
        return epoch_timer.elapsed_seconds

    return time_steps


def prepare_split_fit(build_model, configure_contender, optimizer_name, **compile_options):
    """Run accumshim with `split_batches` at the effective batch size, and other contenders with plain `fit`."""
    if configure_contender is not contenders.configure_accumshim:
        return prepare_fit(build_model, configure_contender, optimizer_name, **compile_options)
    model = build_compiled_model(build_model, contenders.configure_plain_optimizer, optimizer_name, **compile_options)
    accumshim.split_batches(model, MICRO_BATCH_SIZE)
    return create_fit_timer(model, EFFECTIVE_BATCH_SIZE)


def prepare_jit_split_fit(build_model, configure_contender, optimizer_name):
    return prepare_split_fit(build_model, configure_contender, optimizer_name, jit_compile=True)


def prepare_auto_size_fit(build_model, configure_contender, optimizer_name):
    """Compare `split_batches` with an automatic size against plain `fit`, on batches that need no splitting."""
    model = build_compiled_model(build_model, contenders.configure_plain_optimizer, optimizer_name)
    if configure_contender is contenders.configure_accumshim:
        accumshim.split_batches(model)
    return create_fit_timer(model, MICRO_BATCH_SIZE)


def prepare_train_on_batch(build_model, configure_contender, optimizer_name):
    model = build_compiled_model(build_model, configure_contender, optimizer_name)
    x, y = networks.create_data(model, MICRO_BATCH_SIZE)
    return create_loop_timer(lambda: model.train_on_batch(x, y))


def prepare_custom_loop(build_model, configure_contender, optimizer_name, step_decorator=None):
    """Run a `GradientTape` loop, which is eager unless `step_decorator` compiles the step."""
    model, optimizer = configure_contender(build_model(), optimizer_name)
    x, y = map(tf.constant, networks.create_data(model, MICRO_BATCH_SIZE))
    variables = model.trainable_variables

    def run_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
        gradients = tape.gradient(loss, variables)
        optimizer.apply_gradients(zip(gradients, variables))

    step_function = step_decorator(run_step) if step_decorator else run_step
    return create_loop_timer(lambda: step_function(x, y))


def prepare_tf_function_loop(build_model, configure_contender, optimizer_name):
    return prepare_custom_loop(build_model, configure_contender, optimizer_name, step_decorator=tf.function)


def prepare_session(build_model, configure_contender, optimizer_name):
    """Run a TF1 session. No alternative supports a raw graph, so the baseline is the `tf.train` optimizer."""
    tf1 = getattr(tf.compat, "v1", tf)

    def create_optimizer(model):
        if configure_contender is not contenders.configure_plain_optimizer:
            _, optimizer = configure_contender(model, optimizer_name)
            return optimizer
        if optimizer_name == "Adam":
            return tf1.train.AdamOptimizer(1e-5)
        return tf1.train.MomentumOptimizer(1e-5, momentum=0.9)

    with tf.Graph().as_default() as graph:
        model = build_model()
        targets = tf1.placeholder("float32", (None, networks.OUTPUT_COUNT))
        loss = tf.reduce_mean(tf.square(model.output - targets))
        if configure_contender is contenders.configure_no_update:
            train_op = contenders.consume_gradients(tf.gradients(loss, model.trainable_weights))
        else:
            train_op = create_optimizer(model).minimize(loss, var_list=model.trainable_weights)
        session = tf1.Session(graph=graph)
        session.run(tf1.global_variables_initializer())
    x, y = networks.create_data(model, MICRO_BATCH_SIZE)
    feed_dict = {model.input: x, targets: y}
    return create_loop_timer(lambda: session.run(train_op, feed_dict))


# Interface names appear on the command line and in docs/results/speed.jsonl.
INTERFACES = {
    "fit": prepare_fit,
    "jit": prepare_jit_fit,
    "open_batch_axis": prepare_dynamic_batch_fit,
    "split": prepare_split_fit,
    "split_jit": prepare_jit_split_fit,
    "fits_whole": prepare_auto_size_fit,
    "train_on_batch": prepare_train_on_batch,
    "eager": prepare_custom_loop,
    "function": prepare_tf_function_loop,
    "session": prepare_session,
}


def list_default_interfaces():
    """Return the names of the interfaces to benchmark on the installed Keras when none are specified."""
    names = ["fit", "train_on_batch"]
    if IS_STANDALONE or IS_EAGER:
        names += ["split", "fits_whole"]
    if tf and IS_EAGER:
        names += ["eager", "function"]
        if IS_KERAS3 or hasattr(keras.optimizers, "legacy"):
            names += ["jit", "split_jit"]
    elif tf and not tf.executing_eagerly():
        names.append("session")
    elif FRAMEWORK == "torch":
        names.append("jit")
    return names
