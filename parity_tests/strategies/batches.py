"""What a random batch may have beyond its x and y."""


def with_sample_weights(batch, model, rng):
    """A third part, with a weight for each example or for each step. Some are 0."""
    x, y = batch
    shape = y.shape[: rng.choice([1, len(model.output_shape)])]
    return x, y, rng.uniform(-0.4, 2, shape).clip(0)
