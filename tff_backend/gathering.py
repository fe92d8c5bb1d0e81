"""Brings every client's value to the server unsummed, which TFF has no intrinsic for."""

from typing import Any

import tensorflow as tf
import tensorflow_federated as tff


def gather(values: Any) -> Any:
    """Inside a federated computation: each tensor gains a first axis of clients, in their order."""
    member = values.type_signature.member
    nothing = _empty_stacks(member)
    stacks = nothing.type_signature.result

    @tff.tensorflow.computation(stacks, stacks)
    def join(first: Any, second: Any) -> Any:
        return tf.nest.map_structure(lambda a, b: tf.concat([a, b], axis=0), first, second)

    @tff.tensorflow.computation(stacks, member)
    def append(stack: Any, value: Any) -> Any:
        return tf.nest.map_structure(lambda a, b: tf.concat([a, b[None]], axis=0), stack, value)

    unchanged = tff.tensorflow.computation(lambda stack: stack, stacks)
    return tff.federated_aggregate(values, nothing(), append, join, unchanged)


def unstack(stacks: Any) -> list[Any]:
    """What `gather` returned, as one structure for each client."""
    rows = zip(*tf.nest.flatten(stacks), strict=True)
    return [tf.nest.pack_sequence_as(stacks, list(row)) for row in rows]


def _empty_stacks(member: Any) -> Any:
    def empty(tensor: Any) -> Any:
        # The placeholder hides the length, so that longer stacks have the same type.
        zeros = tf.zeros([0, *tensor.shape], tensor.dtype)
        return tf.compat.v1.placeholder_with_default(zeros, [None, *tensor.shape])

    return tff.tensorflow.computation(
        lambda: tff.types.structure_from_tensor_type_tree(empty, member)
    )


class Gathering(tff.aggregators.WeightedAggregationFactory):
    """Returns zeros, and keeps every client's (value, weight) as its state."""

    def create(self, value_type: Any, weight_type: Any) -> Any:
        @tff.tensorflow.computation
        def zeros() -> Any:
            return tff.types.structure_from_tensor_type_tree(
                lambda tensor: tf.zeros(tensor.shape, tensor.dtype), value_type
            )

        nothing = _empty_stacks(tff.to_type((value_type, weight_type)))
        start = tff.federated_computation(lambda: tff.federated_eval(nothing, tff.SERVER))
        at_clients = [tff.FederatedType(each, tff.CLIENTS) for each in (value_type, weight_type)]

        @tff.federated_computation(start.type_signature.result, *at_clients)
        def keep(state: Any, value: Any, weight: Any) -> Any:
            return tff.templates.MeasuredProcessOutput(
                state=gather(tff.federated_zip((value, weight))),
                result=tff.federated_eval(zeros, tff.SERVER),
                measurements=tff.federated_value((), tff.SERVER),
            )

        return tff.templates.AggregationProcess(start, keep)


def gathering_process(metrics_type: Any) -> Any:
    """For federated evaluation: each client's metrics, where TFF would put their sum."""
    start = tff.federated_computation(lambda: tff.federated_value((), tff.SERVER))

    @tff.federated_computation(
        start.type_signature.result, tff.FederatedType(metrics_type, tff.CLIENTS)
    )
    def report(state: Any, metrics: Any) -> Any:
        result = tff.federated_zip((gather(metrics), state))
        return tff.templates.MeasuredProcessOutput(state, result, state)

    return tff.templates.AggregationProcess(start, report)
