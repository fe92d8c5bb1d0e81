"""The bugs that can be planted, each with the choices that it needs to have an effect."""

from dataclasses import replace

_DROPOUT = {"dropout": ["seeded", "unseeded"]}
_BATCH_NORM = {"model": ["bn8", "bn16"]}

ANY_FRAMEWORK = {
    "client_rate_high": {},  # by 1%, as are the next three
    "client_rate_low": {},
    "server_rate_high": {},
    "server_rate_low": {},
    "last_batch_dropped": {},  # of each client's last epoch
    "flipped_sign": {},
    "halved_server_rate": {},
    "unweighted_mean": {},
    "dropout_off": _DROPOUT,
}
JAX_ONLY = {
    # In the model and the loss
    "dropout_not_rescaled": _DROPOUT,
    "batch_norm_in_inference": _BATCH_NORM,
    "batch_norm_momentum_reversed": _BATCH_NORM,  # as PyTorch reads that number
    "softmax_twice": {},
    "summed_loss": {"client": "sgd"},  # Adam would hide the scale
    "short_batch_underweighted": {},  # padded with masked rows, which the mean counts
    # In the client's loop
    "gradients_accumulate": {},  # never set back to zero
    "first_epoch_only": {"epochs": [2, 3]},  # the iterator is exhausted
    "labels_shuffled": {},  # apart from their images
    "unasked_weight_decay": {},
    "adam_step_stuck": {"client": "adam"},  # the bias correction is always that of step 1
    "optimizer_state_kept": {"client": ["momentum", "adam"]},  # from one client to the next
    # Between the clients and the server
    "clients_chained": {},
    "stale_broadcast": {},  # clients get the weights of the round before
    "float16_upload": {},  # of the trained weights
    # On the server
    "weighted_by_batches": {},
    "counts_misaligned": {},  # each delta has the count of the next client
    "last_client_lost": {},  # from the sum, but not from the divisor
    "server_state_lost": {"server": ["momentum", "adam"]},
    "statistics_left_behind": _BATCH_NORM,
}
BUGS = ANY_FRAMEWORK | {bug: {"framework": "jax", **needs} for bug, needs in JAX_ONLY.items()}

_CLIENT_FACTORS = {"client_rate_high": 1.01, "client_rate_low": 0.99}
_SERVER_FACTORS = {"server_rate_high": 1.01, "server_rate_low": 0.99, "halved_server_rate": 0.5}


def misconfigured(plan):
    """The plan that the loop is given: some bugs are only a wrong setting."""

    def scaled(optimizer, factors):
        return replace(optimizer, learning_rate=optimizer.learning_rate * factors.get(plan.bug, 1))

    return replace(
        plan,
        client_optimizer=scaled(plan.client_optimizer, _CLIENT_FACTORS),
        server_optimizer=scaled(plan.server_optimizer, _SERVER_FACTORS),
        dropout_rate=0.0 if plan.bug == "dropout_off" else plan.dropout_rate,
    )


def batches_used(plan, batches):
    if plan.bug == "last_batch_dropped":
        return batches[:-1]
    if plan.bug == "first_epoch_only":
        return batches[: len(batches) // plan.epochs]
    return batches
