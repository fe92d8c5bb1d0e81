"""What a table's columns become."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import refimpl as ri
from parity_tests.data.samples import plain

GAPS = "site,y,age,sex\na,0,20,f\na,1,?,m\nb,1,40,NA\nb,,90,f\nc,0,,m\n"


def load(source, **options):
    return ri.load_clients(source, **{"client": "site", "label": "y", **options})


def frame(**columns):
    size = len(next(iter(columns.values())))
    return pd.DataFrame({"site": ["a"] * size, "y": np.arange(size) % 2, **columns})


def test_csv_parquet_and_dataframes_agree(write, tmp_path):
    table = frame(mass=[1.5, None, 3.5], on=[True, False, True], kind=["x", "y", None], n=[3, 1, 2])
    table["site"] = ["007", "7", "007"]
    table.astype({"kind": "category"}).set_axis([5, 9, 7]).to_parquet(tmp_path / "t.parquet")
    sources = [table, table.set_index("site"), write(table.to_csv()), tmp_path / "t.parquet"]
    expected = {
        "007": ([[1.5, 1, 1, 0, 3], [3.5, 1, 0, 0, 2]], [0, 0]),
        "7": ([[2.5, 0, 0, 1, 1]], [1]),
    }
    for source in sources:
        assert plain(load(source, missing="fill")) == expected


def test_ids_keep_their_type_and_sort_naturally(write):
    assert list(load(frame(x=[1, 2, 3]).assign(site=[10, 9, 10]))) == [9, 10]
    assert list(load(write("site,y,x\ns10,0,1\ns9,0,1\nNA,0,1\n"))) == ["NA", "s9", "s10"]


def test_missing_cells_are_counted_by_column_and_client(write):
    with pytest.raises(ri.InputError) as error:
        load(write(GAPS))
    for part in ["4 missing", "age: 2 (a 1, c 1)", "sex: 1 (b 1)", "y: 1 (b 1)", "--missing fill"]:
        assert part in str(error.value)


def test_a_row_of_nothing_but_missing_cells_is_not_an_empty_row(write):
    with pytest.raises(ri.InputError, match="3 missing"):
        load(write("name,site,y,x\nann,a,0,1\nbob,,,\n"), features=["x"])


def test_fill_uses_the_mean_and_drops_only_unlabelled_rows(write):
    clients = load(write(GAPS), missing="fill")
    assert [client.x.tolist() for client in clients.values()] == [
        [[20, 1, 0], [30, 0, 1]],
        [[40, 0, 0]],
        [[30, 0, 1]],
    ]
    assert "Dropped 1 of 5 rows that have no value in y" in repr(clients)


def test_drop_names_the_clients_that_it_empties(write):
    clients = load(write(GAPS), missing="drop")
    assert list(map(len, clients.values())) == [1, 0, 0] and "no rows left: b, c" in repr(clients)


def test_gaps_in_unused_columns_do_not_count(write):
    assert load(
        write(GAPS.replace("b,,", "b,0,").replace("NA", "f")), ignore=["age"]
    ).input_shape == (2,)


def test_none_is_a_category_but_no_number():
    clients = load(frame(drug=["None", "a", "a"], dose=["None", "1", "3"]), missing="fill")
    assert clients.feature_names == ("drug=a", "drug=None", "dose") and clients["a"].x[0, 2] == 2


def test_ids_are_left_out_unless_named():
    names = [f"person {'x' * i}" for i in range(30)]
    table = frame(patientId=[5] * 30, no=np.arange(30), name=names, gone=[None] * 30, paid=[2] * 30)
    clients = load(table)
    assert clients.feature_names == ("paid",) and "patientId (an id), no (a row" in clients.notes[0]
    assert load(table, features=["paid", "no"])["a"].x[3].tolist() == [2, 3]


def test_categorical_columns_are_taken_as_written(write):
    clients = load(write("site,y,zip\na,A,01\na,a,1\n"), categorical=["zip", "y"])
    assert clients.feature_names == ("zip=01", "zip=1") and clients.class_names == ("A", "a")


@pytest.mark.parametrize(
    ("labels", "y", "classes"),
    [
        (["2", "0.0"], [2, 0], 3),
        (["1", "-1"], [1, 0], 2),
        (["TRUE", "false"], [1, 0], 2),
        ([">50K.", "<=50K"], [1, 0], 2),
        (["1.5", "2"], [1.5, 2], None),
        (["3750", "4000"], [3750, 4000], None),
    ],
)
def test_labels_become_classes_or_stay_quantities(labels, y, classes):
    clients = load(frame(x=[1, 2]).assign(y=labels))
    assert clients["a"].y.tolist() == y and clients.classes == classes
    assert clients["a"].y.dtype == (np.int32 if classes else np.float32)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (frame(x=[1]), {"label": None}, "columns site, y, x.*--label"),
        (frame(x=[1]), {"client": "city"}, "'city'.*--client"),
        (frame(x=[1]), {"ignore": ["z"]}, "'z'.*--ignore"),
        (frame(x=[1]), {"features": ["x", "y"]}, "other than the label"),
        (frame(x=[1]), {"missing": "mean"}, "'fill'"),
        (frame(x=[1, None]).assign(y=[None, 1]), {"missing": "drop"}, "none that is complete"),
        (frame(id=[1]), {}, "a column to learn from"),
        (frame(x=["AA", "Aa"]), {}, "AA and Aa.*--categorical x"),
        (frame(x=["2024-01-02", "2024-01-03"]), {}, "dates.*--ignore x"),
        (frame(x=pd.to_datetime(["2024-01-02", "2024-01-03"])), {}, "dates"),
        (frame(x=[f"t{i // 2}" for i in range(300)]), {}, "150 texts"),
    ],
)
def test_doubtful_columns_are_refused(table, options, message):
    with pytest.raises(ri.InputError, match=message):
        load(table, **options)


def test_a_second_file_is_encoded_like_the_first(write):
    train = load(write("site,y,age,sex\na,cat,20,f\nb,dog,40,m\n"), scale=True)
    second = write("SEX;extra;Age;y\nm;1;45,0;Dog\nx;1;;dog\n", "test.csv")
    test = ri.load_clients(second, like=train, missing="fill")
    assert plain(test) == {"all": ([[1.5, 0, 1], [0, 0, 0]], [1, 1])}
    with pytest.raises(ri.InputError, match=r"row 3, column 'SEX'.*\(f, m\), got 'x'"):
        ri.load_clients(second, like=train)
    with pytest.raises(ri.InputError, match="got 'fox'"):
        ri.load_clients(write("y,age,sex\nfox,1,f\n"), like=train, missing="fill")


def test_each_client_s_file_has_its_own_conventions_and_one_encoding(write):
    write("y,x,kind\ndog,1.5,b\n", "in/007.csv")
    write("Kind;X;Y\na;2,5;cat\n", "in/north.CSV", "utf-16")
    write("y,x,kind\n", "in/south.csv")
    write(b"\0\5", "in/._007.csv")
    clients = ri.load_clients(write("Notes", "in/README.txt").parent, label="y")
    assert plain(clients) == {
        "007": ([[1.5, 0, 1]], [1]),
        "north": ([[2.5, 1, 0]], [0]),
        "south": ([], []),
    }


def test_errors_name_the_client_s_file(write):
    first = write("y,x\n0,1\n1,2\n", "a.csv")
    with pytest.raises(ri.InputError, match=r"b\.csv, row 3, column 'x'"):
        ri.load_clients([first, write("y,x\n0,1\n1,oops\n", "b.csv")], label="y")
    with pytest.raises(ri.InputError, match=r"a\.csv: expected the columns of .*got no z"):
        ri.load_clients({1: first, 2: write("y,x,z\n0,1,2\n", "b.csv")}, label="y")


def test_files_named_train_and_test_are_splits_and_not_clients(write):
    write("y,x\n0,1\n", "train.csv")
    folder = write("y,x\n1,2\n", "test.csv").parent
    assert plain(ri.load_clients(folder, label="y")) == {"all": ([[1]], [0])}
    assert plain(ri.load_clients(folder, label="y", split="test")) == {"all": ([[2]], [1])}


@pytest.mark.parametrize(
    ("labels", "label_type", "y", "names"),
    [
        ([34, 71, 34], "quantity", [34, 71, 34], None),
        ([-1, 1, 1], "quantity", [-1, 1, 1], None),
        ([2, 0, 2], "class", [2, 0, 2], None),
        ([1.5, 0.25, 1.125], "class", [2, 0, 1], ("0.25", "1.125", "1.5")),
        ([200_000, -3, -20], "class", [2, 1, 0], ("-20", "-3", "200000")),
    ],
)
def test_the_user_says_whether_labels_are_classes(labels, label_type, y, names):
    table = frame(x=[1, 2, 3]).assign(y=labels)
    for source, options in [(table, {"label": "y"}), ((np.eye(3), np.array(labels)), {})]:
        clients = ri.load_clients(source, label_type=label_type, **options)
        assert clients["all"].y.tolist() == y
        assert clients.class_names == names
        assert clients.classes == (3 if label_type == "class" else None)
        assert clients["all"].y.dtype.kind == ("i" if label_type == "class" else "f")
        assert plain(ri.load_clients(source, like=clients)) == plain(clients)


def test_text_is_no_quantity():
    with pytest.raises(ri.InputError, match="a number, got 'cat'"):
        load(frame(x=[1]).assign(y="cat"), label_type="quantity")


@pytest.mark.parametrize("kind", ["String", "Categorical", "Enum"])
def test_polars_frames_agree_with_pandas(kind, tmp_path):
    columns = {"site": ["b", "a", "b"], "y": ["p", "q", "p"], "x": [1.5, None, 3], "on": [True] * 3}
    dtype = pl.Enum(["p", "q", "a", "b"]) if kind == "Enum" else getattr(pl, kind)
    table = pl.DataFrame(columns).with_columns(pl.col("site", "y").cast(dtype))
    table.write_parquet(tmp_path / "t.parquet")
    expected = plain(load(pd.DataFrame(columns), missing="fill"))
    with_lists = table.with_columns(tags=pl.Series([["u"], [], None]))
    assert plain(load(table, missing="fill")) == expected
    assert plain(load(tmp_path / "t.parquet", missing="fill")) == expected
    assert plain(load(with_lists, missing="fill", ignore=["tags"])) == expected
    with pytest.raises(ri.InputError, match="--ignore tags"):
        load(with_lists, missing="fill")
    with pytest.raises(ri.InputError, match="Collect a lazy frame"):
        load(table.lazy())


@pytest.mark.parametrize(
    ("column", "x"),
    [
        (pd.cut([1, 9, 2], [0, 5, 10]), [[1, 0], [0, 1], [1, 0]]),
        (pd.arrays.SparseArray([0, 9, 2]), [[0], [9], [2]]),
        (pd.Categorical([1, 9, 2]), [[1], [9], [2]]),
        (pd.array([1, 9, 2], "Int8"), [[1], [9], [2]]),
        (np.float16([1, 9, 2]), [[1], [9], [2]]),
        (pd.array(["p", "q", "p"], "string[pyarrow]"), [[1, 0], [0, 1], [1, 0]]),
    ],
)
def test_pandas_s_own_types(column, x):
    assert load(frame(x=column))["a"].x.tolist() == x
