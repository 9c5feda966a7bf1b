"""A script that trains in two processes under DistributedDataParallel: python -m torch_ranks STORE_DIRECTORY."""

import functools
import sys

import reference
import torch
from models import build_reference_model
from reference import assert_close
from splitting import X, Y, build_model_pair, create_sgd, dice_loss

from accumshim import SGDAccumulate

WORLD_SIZE = 2


def gather_from_all_ranks(value):
    values = [None] * WORLD_SIZE
    torch.distributed.all_gather_object(values, value)
    return values


def build_sgd_model(loss="mse"):
    return build_reference_model(create_sgd(), loss=loss)


def check_splitting_with_uneven_batches(rank, loss):
    samples = [slice(0, 13), slice(13, 20)][rank]
    plain_model, split_model = build_model_pair(functools.partial(build_sgd_model, loss))
    for model in (plain_model, split_model):
        for _ in range(3):
            model.train_on_batch(X[samples], Y[samples])
    assert_close(split_model.get_weights(), plain_model.get_weights())
    first_kernel, second_kernel = gather_from_all_ranks(split_model.get_weights()[0])
    assert_close([first_kernel], [second_kernel])
    print("matches plain training", flush=True)


def check_automatic_size_with_different_budgets(rank):
    memory_budget = [8000, 10**9][rank]
    plain_model, split_model = build_model_pair(build_sgd_model, "auto", memory=memory_budget)
    for model in (plain_model, split_model):
        model.train_on_batch(X, Y)
    assert_close(split_model.get_weights(), plain_model.get_weights())
    first_size, second_size = gather_from_all_ranks(split_model.micro_batch_size)
    assert first_size == second_size < len(X)


def check_accumulation_with_uneven_batches(rank):
    model = build_reference_model(SGDAccumulate(0.1, accum_iters=2))
    for samples_by_rank in ([slice(0, 2), slice(2, 9)], [slice(9, 20), slice(20, 21)]):
        samples = samples_by_rank[rank]
        model.train_on_batch(X[samples], Y[samples])
    reference_optimizer = reference.SGD(reference.create_initial_weights(), 0.1)
    assert_close(model.get_weights(), reference.train_on_batches(reference_optimizer, X[:21], Y[:21], 21))


def run_checks(rank, store_directory):
    torch.distributed.init_process_group("gloo", f"file://{store_directory}/store", rank=rank, world_size=WORLD_SIZE)
    for loss in ("mse", dice_loss):
        check_splitting_with_uneven_batches(rank, loss)
    check_automatic_size_with_different_budgets(rank)
    check_accumulation_with_uneven_batches(rank)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(run_checks, (sys.argv[1],), WORLD_SIZE)
