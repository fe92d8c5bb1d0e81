"""What TensorFlow and TFF save comes back as the live model had it."""

import asyncio
import shutil

import numpy as np
import pytest

import refimpl as ri
from parity_tests.files.samples import same_arrays
from parity_tests.files.test_conversion_lines import line_for

pytestmark = pytest.mark.tff


@pytest.fixture(scope="module")
def tf(tb):
    import tensorflow

    return tensorflow


def drawn(keras_model, seed=0):
    rng = np.random.default_rng(seed)
    keras_model.set_weights([rng.uniform(0.5, 1, it.shape) for it in keras_model.get_weights()])
    return keras_model


def small(tf, seed=0):
    layers = tf.keras.layers
    chain = [layers.Input((3,)), layers.Dense(3), layers.BatchNormalization(), layers.Dense(3)]
    return drawn(tf.keras.Sequential(chain), seed)


@pytest.mark.parametrize("name", ["twelve_alike", "nested", "towers", "masked", "residual"])
def test_a_keras_checkpoint_holds_the_live_weights(tb, tf, tmp_path, name):
    from parity_tests.files import keras_side

    live = drawn(getattr(keras_side, name)())
    live.compile("adam", "mse")
    live.optimizer.build(live.trainable_variables)
    live.save_weights(tmp_path / "net")
    model, weights = tb.from_keras(live)
    assert tb.load_weights(tmp_path / "net", model) == weights
    exec(line_for(tmp_path / "net", "TensorFlow checkpoint"), {})
    assert ri.load_weights(tmp_path / "net.npz", model) == weights


def test_every_path_of_a_managers_folder_leads_to_its_checkpoint(tb, tf, tmp_path):
    live, optimizer = small(tf), tf.keras.optimizers.legacy.Adam()
    optimizer._create_all_weights(live.trainable_variables)
    saved = tf.train.Checkpoint(net=live, opt=optimizer, step=tf.Variable(1))
    manager = tf.train.CheckpointManager(saved, tmp_path / "first", None)
    manager.save(9)
    older = live.get_weights()
    drawn(live, 1)
    manager.save(10)
    folder = (tmp_path / "first").rename(tmp_path / "moved")
    for name in ("", "checkpoint", "ckpt-10", "ckpt-10.index", "ckpt-10.data-00000-of-00001"):
        assert same_arrays(tb.load_weights(folder / name), live.get_weights())
        assert "tff_backend.load_weights" in line_for(folder / name, "TensorFlow checkpoint")
    assert same_arrays(tb.load_weights(folder / "ckpt-9"), older)
    (folder / "checkpoint").unlink()
    assert same_arrays(tb.load_weights(folder), live.get_weights())


def test_a_saved_model_and_tensorflow_1s_names_load(tb, tf, tmp_path):
    model, weights = tb.from_keras(live := small(tf))
    live.save(tmp_path / "saved")
    named = {it.name[:-2]: it for it in live.weights}
    named |= {"global_step": tf.Variable(1), f"{next(iter(named))}/Adam": tf.Variable([1.0])}
    tf.compat.v1.train.Saver(named).save(None, str(tmp_path / "old"))
    assert tb.load_weights(tmp_path / "saved", model) == weights
    assert tb.load_weights(tmp_path / "old", model) == weights


def test_one_of_two_models_is_picked_by_its_part(tb, tf, tmp_path):
    first, second = small(tf), small(tf, 1)
    path = tf.train.Checkpoint(critic=first, generator=second).write(tmp_path / "both")
    model, weights = tb.from_keras(second)
    assert tb.load_weights(path, model, part="generator") == weights
    with pytest.raises(ri.InputError, match="expected 8 arrays"):
        tb.load_weights(path, model)
    with pytest.raises(ri.InputError, match="got critic, generator"):
        tb.load_weights(path, part="gen")


def test_attributes_that_do_not_tell_layers_apart_are_refused(tb, tf, tmp_path):
    model, weights = tb.from_keras(live := small(tf))
    first, norm, last = live.layers
    path = tf.train.Checkpoint(fc2=last, bn=norm, fc1=first).write(tmp_path / "numbered")
    assert tb.load_weights(path, model) == weights
    path = tf.train.Checkpoint(stem=first, bn=norm, head=last).write(tmp_path / "named")
    with pytest.raises(ri.InputError, match="tell layers apart"):
        tb.load_weights(path, model)
    with pytest.raises(ri.InputError, match="tell layers apart"):
        ri.load_weights(tb.load_weights(path), model)


def test_tffs_program_state_gives_the_latest_weights(tb, tf, tmp_path):
    import tensorflow_federated as tff

    manager = tff.program.FileProgramStateManager(tmp_path / "run")
    for version in (9, 10):
        model, weights = tb.from_keras(live := small(tf, version))
        tff_weights = tff.learning.models.ModelWeights.from_model(live)
        arrays = tf.nest.map_structure(np.array, tff_weights)
        finalizer = {"learning_rate": 1.0, "accumulator": arrays.trainable}
        state = tff.learning.templates.LearningAlgorithmState(arrays, (), (), (), finalizer)
        asyncio.run(manager.save((state, version), version))
    shutil.copytree(tmp_path / "run/program_state_9", tmp_path / "run/program_state_11_temp1234")
    assert tb.load_weights(tmp_path / "run", model) == weights
    assert tb.load_weights(tmp_path / "run/program_state_9", model) != weights
    exec(line_for(tmp_path / "run", "TensorFlow checkpoint"), {})
    assert ri.load_weights(tmp_path / "run.npz", model) == weights


def test_a_damaged_checkpoint_never_gives_other_weights(tb, tf, tmp_path):
    (live := small(tf)).save_weights(tmp_path / "net")
    refused = 0
    for file in tmp_path.glob("net.*"):
        content = file.read_bytes()
        for place in np.linspace(0, len(content) - 1, 20, dtype=int):
            for damaged in (content[:place], content[:place] + b"\x41" + content[place + 1 :]):
                file.write_bytes(damaged)
                try:
                    assert same_arrays(tb.load_weights(tmp_path / "net"), live.get_weights())
                except ri.InputError:
                    refused += 1
        file.write_bytes(content)
    assert refused >= 40
    with pytest.raises(ri.InputError, match=r"no other\.index"):
        tb.load_weights(tmp_path / "other")
