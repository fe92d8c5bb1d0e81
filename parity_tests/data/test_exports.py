"""An exported model takes raw data, and trained weights get the scaling that they know."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import refimpl as ri
from refimpl.cli.main import main
from refimpl.data.federation import DataOptions
from refimpl.problem import ModelOptions

SUFFIXES = [".keras", ".h5", ".weights.h5", ".npz", ".safetensors"]
RUNS = {
    "table": "--data birds.csv --label kind --model mlp",
    "quantity": "--data birds.csv --label grams --model mlp --client-rate 0.02",
    "images": "--data paper.npz --model cnn",
}
FROZEN = "--rounds 1 --client-rate 0 --json"
KERAS_SIDE = """
import sys, keras, numpy as np
for name in sys.argv[1:]:
    models = {}
    for suffix in (".keras", ".h5"):
        models[suffix] = keras.models.load_model(name + suffix, compile=False)
    for suffix in (".weights.h5", ".npz"):
        models[suffix] = keras.models.model_from_json(open(name + ".json").read())
    models[".weights.h5"].load_weights(name + ".weights.h5")
    with np.load(name + ".npz") as arrays:
        models[".npz"].set_weights([arrays[key] for key in arrays if "/" in key])
    x = np.load(name + ".x.npy").astype("float32")
    np.save(name + ".keras.npy", [np.asarray(model(x)) for model in models.values()])
    models[".keras"].save(name + ".again.keras")
"""


def refimpl(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in line and not status else result.output


def scores(flags, data):
    """Of the starting weights, on every example of `data`."""
    return refimpl(f"train {flags} --data {data} --test-data {data} {FROZEN}")["rounds"][0]


@pytest.fixture(scope="module", autouse=True)
def birds(tmp_path_factory):
    """A folder with a table, dark digits on white, and a model of each run in every format."""
    rng = np.random.default_rng(0)
    kind = np.arange(240) % 3
    table = pd.DataFrame(
        {
            "grams": rng.normal(3500 + 600 * kind, 100).round(),
            "bill": rng.normal(40 + 8 * (kind == 1), 1.5).round(1),
            "sex": rng.choice(["female", "male"], 240),
            "year": rng.integers(2007, 2010, 240),
            "kind": np.array(["adelie", "chinstrap", "gentoo"])[kind],
        }
    )
    digits = ri.load_digits()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("exports"))
        table.to_csv("birds.csv", index=False)
        np.savez("paper.npz", x=np.uint8(255 - 255 * digits.x[..., 0]), y=digits.y)
        for name, flags in RUNS.items():
            kept = f"train {flags} --clients 2 --rounds 6 --checkpoint {name}.run.npz"
            refimpl(kept)
            for suffix in SUFFIXES:
                refimpl(f"{kept} --resume --save {name}{suffix}")
        yield table


def raw_inputs(name, birds):
    if name == "images":
        return np.load("paper.npz")["x"][..., None]
    label = "kind" if name == "table" else "grams"
    columns = [
        pd.get_dummies(c) if c.dtype.kind == "O" else c
        for _, c in birds.drop(columns=label).items()
    ]
    return pd.concat(columns, axis=1).to_numpy(float)


def trained_outputs(name, birds):
    """What the checkpoint's own model gives, with the scaling worked out here from the data."""
    run = ri.load_checkpoint(f"{name}.run.npz")
    x = raw_inputs(name, birds)
    if name == "images":
        return ri.predict(run.recipe.model, run.state.weights, 1 - x / 255)
    label = "kind" if name == "table" else "grams"
    rows = ri.Examples.pool(
        DataOptions("birds.csv", label=label, clients=2, scale=False).load().train.values()
    )
    x = np.where(
        x.max(axis=0) > 1,
        (x - rows.x.mean(axis=0, dtype=float)) / rows.x.std(axis=0, dtype=float),
        x,
    )
    outputs = ri.predict(run.recipe.model, run.state.weights, x)
    return outputs if name == "table" else outputs * rows.y.std() + rows.y.mean()


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", RUNS)
def test_every_format_answers_on_raw_data_as_the_run_did(birds, name, suffix):
    found = ri.predict(*ri.load_model(name + suffix), raw_inputs(name, birds))
    np.testing.assert_allclose(found, trained_outputs(name, birds), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "version", [pytest.param(2, marks=pytest.mark.tff), pytest.param(3, marks=pytest.mark.keras3)]
)
def test_keras_answers_on_raw_data_as_the_run_did(birds, version):
    python = sys.executable if version == 2 else os.environ.get("REFIMPL_KERAS3_PYTHON")
    if not python:
        pytest.skip("set REFIMPL_KERAS3_PYTHON to an interpreter with Keras 3 and JAX")
    for name in RUNS:
        np.save(f"{name}.x.npy", raw_inputs(name, birds))
        ri.save_model(f"{name}.json", ri.load_model(f"{name}.weights.h5")[0])
    settings = os.environ | {"KERAS_BACKEND": "jax", "KERAS_HOME": str(Path.cwd())}
    subprocess.run([python, "-c", KERAS_SIDE, *RUNS], env=settings, check=True)
    for name in RUNS:
        for found in np.load(f"{name}.keras.npy"):
            np.testing.assert_allclose(found, trained_outputs(name, birds), rtol=1e-4, atol=1e-4)

    # Saved again by Keras it has no record, but must not be scaled a second time, then or later.
    expected = scores("--model table.keras", "birds.csv")["test_loss"]
    again = scores("--model table.again.keras --label kind --save third.keras", "birds.csv")
    third = scores("--model third.keras", "birds.csv")
    assert [again["test_loss"], third["test_loss"]] == pytest.approx([expected] * 2, rel=1e-3)


@pytest.mark.parametrize(
    "flags",
    [f"--model table{suffix}" for suffix in [*SUFFIXES, ".run.npz"]]
    + [f"--model mlp --weights table{suffix}" for suffix in [*SUFFIXES, ".run.npz"]]
    + ["--model table.keras --weights table.run.npz", "--model table.keras --no-scale"],
)
@pytest.mark.parametrize("absent", ["adelie", "gentoo"])
def test_a_file_may_lack_a_class_and_a_category_and_have_other_columns(birds, flags, absent):
    kept = ((birds.kind != absent) & (birds.sex == "male")).to_numpy()
    birds[kept].iloc[:, ::-1].assign(extra=1.5).to_csv("later.csv", index=False)
    right = trained_outputs("table", birds)[np.arange(240), np.arange(240) % 3][kept]
    found = scores(flags, "later.csv")
    assert found["test_loss"] == pytest.approx(-np.log(right).mean(), rel=1e-3)
    assert found["test_accuracy"] > 0.95


def test_doctor_and_further_training_use_the_record(birds):
    birds[birds.kind != "adelie"].iloc[:, ::-1].to_csv("later.csv", index=False)
    assert "as the model's file records" in " ".join(
        refimpl("doctor --model table.h5 --data later.csv --clients 2").split()
    )
    scores("--model table.keras --save second.keras", "later.csv")
    assert ri.load_model("second.keras") == ri.load_model("table.keras")


@pytest.mark.tff
def test_parity_uses_the_record(birds):
    birds[birds.kind != "adelie"].iloc[:, ::-1].to_csv("later.csv", index=False)
    found = refimpl("parity --model table.keras --data later.csv --clients 2 --rounds 1 --json")
    assert found["verdict"] == "match"
    assert found["rounds"][0]["train_accuracy"] > 0.95


def test_a_quantity_stays_one_where_its_values_look_like_classes(birds):
    birds.assign(grams=birds.grams // 10).to_csv("later.csv", index=False)
    assert "test_accuracy" not in scores("--model quantity.keras", "later.csv")
    assert scores("--model quantity.npz", "birds.csv")["test_loss"] < 0.1


def test_the_library_exports_and_reads_rows_for_an_export(birds):
    train = ri.load_clients("birds.csv", label="kind", scale=True)
    model = ri.zoo.mlp(train.input_shape, train.classes)
    weights = ri.initial_weights(model)
    ri.save_model("own.keras", model, weights, preprocessing=train.preprocessing)
    Path("row.csv").write_text("kind,year,sex,bill,grams\ngentoo,2008,male,?,4700\n")
    raw = ri.load_clients("row.csv", like="own.keras", missing="fill")
    assert raw.class_names == ("adelie", "chinstrap", "gentoo")
    assert raw["all"].y.tolist() == [2]
    np.testing.assert_allclose(raw["all"].x, [[4700, birds.bill.mean(), 0, 1, 2008]], rtol=1e-6)
    scaled = ri.load_clients("row.csv", like=train, missing="fill")["all"].x
    np.testing.assert_allclose(
        ri.predict(*ri.load_model("own.keras"), raw["all"].x),
        ri.predict(model, weights, scaled),
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--model table.keras --data no_bill.csv", "a column 'bill'"),
        ("--model table.keras --data emperor.csv", "got 'emperor'"),
        ("--model table.keras --data birds.csv --client islnd", "a column 'islnd'"),
        ("--model table.keras --data birds.csv --features bill", "trained on (grams, bill"),
        ("--model table.keras --data birds.csv --label-type quantity", "expected class"),
        ("--model images.keras --data fractions.npz", "pixels from 0 to 255"),
        ("--model damaged.npz --data birds.csv", "damaged.npz"),
    ],
)
def test_data_that_does_not_fit_the_record_is_refused(birds, flags, says):
    birds.drop(columns="bill").to_csv("no_bill.csv", index=False)
    birds.replace("gentoo", "emperor").to_csv("emperor.csv", index=False)
    np.savez("fractions.npz", x=np.load("paper.npz")["x"] / 255, y=np.load("paper.npz")["y"])
    with zipfile.ZipFile("table.npz") as whole, zipfile.ZipFile("damaged.npz", "w") as damaged:
        for name in whole.namelist():
            damaged.writestr(name, whole.read(name).replace(b'"spread": [', b'"spread": [0, '))
    assert says in refimpl(f"train {flags}", status=2)


def first_inputs(model, **data):
    problem = ModelOptions(model).load(DataOptions(clients=1, holdout=0, **data))
    return problem.federation.train[0].x


def test_columns_stay_raw_under_weights_that_record_nothing(birds):
    birds.assign(kind=birds.grams > 4400).to_csv("heavy.csv", index=False)
    data = {"data": "heavy.csv", "label": "kind", "features": ("grams", "bill")}
    model = ri.Model([ri.Dense(1, "sigmoid")], (2,))
    for weights in ([[[0.01], [0]], [-44]], [[[0.01], [-1.05]], [0]], [[[0], [0.001]], [0.5]]):
        ri.save_model("raw.keras", model, weights)
        assert first_inputs("raw.keras", **data)[:, 0].min() > 3000
    assert first_inputs("raw.keras", **data, scale=True).max() < 4
    ri.save_model("untrained.keras", model, ri.initial_weights(model))
    assert first_inputs("untrained.keras", **data).max() < 4


@pytest.mark.parametrize("name", RUNS)
def test_weights_that_need_scaling_get_it_without_a_record(name):
    ri.save_model("bare.keras", *ri.load_model(f"{name}.run.npz"))
    flags = f"{RUNS[name]} --clients 2 {FROZEN}"
    found, expected = (
        refimpl(f"train {flags} --model {file}")["rounds"][0]
        for file in ("bare.keras", f"{name}.keras")
    )
    assert found["test_loss"] == expected["test_loss"]


@pytest.mark.parametrize(("divisor", "largest"), [(1, 1), (255, 255)])
def test_pixels_are_divided_only_for_weights_that_were_trained_so(divisor, largest):
    refimpl("train --model softmax --rounds 5 --save digits.keras")
    model, (kernel, bias) = ri.load_model("digits.keras")
    ri.save_model("bare.keras", model, [kernel / divisor, bias])
    digits = ri.load_digits()
    np.savez("bytes.npz", x=np.uint8(255 * digits.x), y=digits.y)
    assert first_inputs("bare.keras", data="bytes.npz").max() == largest


def test_classes_are_not_renumbered_under_weights_that_do_not_name_them(birds):
    ri.save_model("bare.keras", *ri.load_model("table.run.npz"))
    birds[birds.kind != "adelie"].to_csv("later.csv", index=False)
    output = refimpl("train --model bare.keras --data later.csv --label kind", status=2)
    assert "all 3 classes" in output
