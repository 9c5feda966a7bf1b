"""Matches full-batch training with two Hugging Face models: BERT with weight decay and warm-up, GPT-2 on padded text.

Needs TensorFlow 2.15 and transformers 4. `ci/test -e bert-tf215` installs them and runs this script.
"""

import numpy as np
import tensorflow as tf
from transformers import BertConfig, GPT2Config, TFBertForSequenceClassification, TFGPT2LMHeadModel, create_optimizer

from accumshim import accumulate, split_batches

MICRO_BATCH_SIZE = 4
ACCUMULATION_STEPS = 4
BATCH_SIZE = MICRO_BATCH_SIZE * ACCUMULATION_STEPS
SAMPLE_COUNT = 96
SEQUENCE_LENGTH = 8
VOCABULARY_SIZE = 50
IGNORED_LABEL = -100  # Hugging Face's losses skip tokens with this label.

# Dropout is disabled in both models, because its masks depend on the batch size.
BERT_CONFIG = BertConfig(
    vocab_size=VOCABULARY_SIZE,
    hidden_size=16,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=32,
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
)
GPT2_CONFIG = GPT2Config(
    vocab_size=VOCABULARY_SIZE,
    n_positions=SEQUENCE_LENGTH,
    n_embd=16,
    n_layer=2,
    n_head=2,
    resid_pdrop=0.0,
    embd_pdrop=0.0,
    attn_pdrop=0.0,
)


def flatten_weights(model):
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def train_bert(data, batch_size, accum_iters=None, micro_batch_size=None):
    """Train a new BERT classifier for one epoch, and return the change in its flattened weights."""
    tf.keras.utils.set_random_seed(0)
    model = TFBertForSequenceClassification(BERT_CONFIG)
    model.build_in_name_scope()
    initial_weights = flatten_weights(model)

    # The schedule counts updates, not micro-batches.
    optimizer, _ = create_optimizer(
        init_lr=0.002,
        num_train_steps=SAMPLE_COUNT // BATCH_SIZE,
        num_warmup_steps=2,
        weight_decay_rate=0.1,
        adam_epsilon=1e-6,
    )
    if accum_iters:
        optimizer = accumulate(optimizer, accum_iters)
    model.compile(optimizer)
    if micro_batch_size:
        split_batches(model, micro_batch_size)

    model.fit(data, batch_size=batch_size, shuffle=False, verbose=0)
    return flatten_weights(model) - initial_weights


def check_bert(input_ids, class_labels):
    data = {"input_ids": input_ids, "labels": class_labels}
    expected_change = train_bert(data, BATCH_SIZE)
    max_change = np.abs(expected_change).max()
    assert max_change > 1e-5

    changes_by_label = {
        "accumulate": train_bert(data, MICRO_BATCH_SIZE, accum_iters=ACCUMULATION_STEPS),
        "split_batches": train_bert(data, BATCH_SIZE, micro_batch_size=MICRO_BATCH_SIZE),
    }
    for label, change in changes_by_label.items():
        max_error = np.abs(change - expected_change).max()
        print(f"BERT with {label}: weights changed by up to {max_change:.1e}, and differ by {max_error:.1e}")
        assert max_error < 1e-5


def count_target_tokens(micro_batch):
    """Return the weight of `micro_batch`: GPT-2 computes its loss internally, as a mean over the target tokens."""
    inputs = micro_batch[0]
    is_target = inputs["labels"][:, 1:] != IGNORED_LABEL
    return tf.reduce_sum(tf.cast(is_target, tf.float32))


def train_gpt2(data, micro_batch_size=None, weight=None):
    """Train a new GPT-2 for one epoch, and return its loss and flattened weights in one array."""
    tf.keras.utils.set_random_seed(0)
    model = TFGPT2LMHeadModel(GPT2_CONFIG)
    model.build_in_name_scope()
    model.compile(tf.keras.optimizers.SGD(0.1))
    if micro_batch_size:
        split_batches(model, micro_batch_size, weight=weight)
    history = model.fit(data, batch_size=BATCH_SIZE, shuffle=False, verbose=0).history
    return np.concatenate([history["loss"], flatten_weights(model)])


def check_gpt2(input_ids):
    lengths = np.arange(SAMPLE_COUNT)[:, None] % 7 + 2  # From 2 to 8 tokens.
    padding_mask = np.arange(SEQUENCE_LENGTH) < lengths
    data = {"input_ids": input_ids, "labels": np.where(padding_mask, input_ids, IGNORED_LABEL)}
    full_batch_result = train_gpt2(data)
    # Without `weight`, the transformer runs in micro-batches, and the logits and the loss on the full batch.
    for label, weight in (("with", count_target_tokens), ("without", None)):
        max_error = np.abs(train_gpt2(data, MICRO_BATCH_SIZE, weight) - full_batch_result).max()
        print(f"GPT-2 {label} `weight`: loss and weights differ by {max_error:.1e}")
        assert max_error < 1e-5


def main():
    rng = np.random.RandomState(0)
    input_ids = rng.randint(0, VOCABULARY_SIZE, (SAMPLE_COUNT, SEQUENCE_LENGTH))
    class_labels = rng.randint(0, 2, SAMPLE_COUNT)
    check_bert(input_ids, class_labels)
    check_gpt2(input_ids)


if __name__ == "__main__":
    main()
