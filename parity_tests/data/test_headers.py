"""Files without a header, as UCI publishes them, and files whose first row could be either."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

import refimpl as ri
from parity_tests.data.samples import plain

NUMBERS = "6,148,33.6,1\n1,85,26.6,0\n4,183,23.3,1\n2,89,28.1,0\n"
EXPECTED = {"all": ([[6, 148], [1, 85], [4, 183], [2, 89]], [1, 0, 1, 0])}
MIXED = "0,tcp,181,normal\n2,udp,239,attack\n0,tcp,235,attack\n1,udp,219,normal\n"
WORDS = "high,small,bad\nlow,big,good\nhigh,big,bad\nlow,small,good\n"


@pytest.mark.parametrize(
    "text",
    [
        NUMBERS,
        NUMBERS.replace(",", ";").replace(".", ","),
        NUMBERS.replace(",", "\t"),
        NUMBERS.replace(",", ", ").replace("\n", "\r\n"),
        NUMBERS.replace(",", "   ").replace("\n", " \n "),
        NUMBERS.replace("\n", ",\n"),
        "|1x3 Cross validator\n\n" + NUMBERS,
        "Patients,,,\n" + NUMBERS,
        NUMBERS.replace("33.6", "３３．６"),
    ],
)
def test_columns_are_chosen_by_position(write, text):
    clients = ri.load_clients(write(text), label=4, ignore=["3"])
    assert plain(clients) == EXPECTED
    assert clients.feature_names == ("1", "2")
    assert "no header" in clients.notes[0]


@given(st.integers(0, 2**32 - 1), st.integers(5, 9), st.data())
def test_no_row_of_numbers_is_ever_lost(tmp_path_factory, seed, width, data):
    table = np.random.default_rng(seed).integers(0, 12, (15, width))
    label = data.draw(st.integers(1, width))
    path = tmp_path_factory.getbasetemp() / "numbers.csv"
    np.savetxt(path, table, fmt="%d", delimiter=",")
    examples = ri.load_clients(path, label=str(label))["all"]
    np.testing.assert_array_equal(examples.y, table[:, label - 1])
    np.testing.assert_array_equal(examples.x, np.delete(table, label - 1, axis=1))


@pytest.mark.parametrize(("text", "y"), [(MIXED, [1, 0, 0, 1]), (WORDS, [0, 1, 0, 1])])
def test_rows_with_text_are_data_too(write, text, y):
    width = text.partition("\n")[0].count(",") + 1
    assert ri.load_clients(write(text), label=width)["all"].y.tolist() == y


def test_a_first_row_with_missing_cells_is_data(write):
    clients = ri.load_clients(write("3,?,,1\n" + NUMBERS), label=4, missing="fill")
    assert clients["all"].x[0, :2].tolist() == [3, 126.25]


def test_a_first_row_that_is_mostly_empty_is_no_title(write):
    text = "a,,,,,p\n" + "b,1,2,3,4,q\na,2,3,4,5,p\n" * 2
    assert ri.load_clients(write(text), label=6, missing="fill")["all"].y.tolist() == [
        0,
        1,
        0,
        1,
        0,
    ]


@pytest.mark.parametrize("first", ["0,1,2,3,4", "1,2,3,4,5"])
def test_ratings_that_happen_to_count_up_are_not_taken_for_a_header(write, first):
    ratings = "".join(",".join([str(value)] * 5) + "\n" for value in range(6))
    with pytest.raises(ri.InputError, match="--header or --no-header"):
        ri.load_clients(write(f"{first}\n{ratings}"), label=4)


@pytest.mark.parametrize(
    ("text", "label"),
    [(NUMBERS, label) for label in ("148", "0", "y", None)]
    + [(MIXED, label) for label in ("normal", "attack")]
    + [(WORDS, label) for label in ("bad", "good")],
)
def test_a_value_is_never_taken_for_the_label_s_name(write, text, label):
    with pytest.raises(ri.InputError, match=r"no header.*by position"):
        ri.load_clients(write(text), label=label)


@pytest.mark.parametrize(
    ("text", "label", "features"),
    [
        ("site,2019,2020,y\na,1,2,p\nb,3,4,q\n", "y", ("site=a", "site=b", "2019", "2020")),
        ("smoker,age\nsmoker,40\nnever,50\n", "smoker", ("age",)),
        ("price,size,y\n" + WORDS, "y", ("price=high", "price=low", "size=big", "size=small")),
        (pd.DataFrame(np.eye(5)).to_csv(index=False), "0", ("1", "2", "3", "4")),
    ],
)
def test_unusual_headers_are_still_headers(write, text, label, features):
    assert ri.load_clients(write(text), label=label).feature_names == features


@pytest.mark.parametrize("first", ["0,1,2,3", "n/k,7,8,1", "1,2,3,4"])
def test_a_first_row_that_may_be_either_needs_the_option(write, first):
    with pytest.raises(ri.InputError, match=r"row 1.*--header or --no-header"):
        ri.load_clients(write(f"{first}\n{NUMBERS}"), label=3)


def test_the_option_settles_it(write):
    path = write("0,1,2,3\n" + NUMBERS)
    assert plain(ri.load_clients(path, label=3, ignore=[2], header=True)) == EXPECTED
    assert ri.load_clients(path, label=4, header=False)["all"].y.tolist() == [3, 1, 0, 1, 0]


@pytest.mark.parametrize(
    ("text", "label", "message"),
    [
        (NUMBERS + "a,b,c,y\n" + NUMBERS, "y", "row 1.*a row of data"),
        ("6,148\n" + NUMBERS, 2, "row 2: expected 2 cells"),
        ("a,b,c,y\n" + NUMBERS, 4, "the columns a, b, c, y.*header"),
    ],
)
def test_rows_are_not_skipped_to_make_a_table_fit(write, text, label, message):
    with pytest.raises(ri.InputError, match=message):
        ri.load_clients(write(text), label=label)


def test_a_folder_of_data_files(write):
    write("63.0,1.0,?,0\n67.0,1.0,3.0,2\n", "uci/processed.cleveland.data")
    write("28,0,1,1\n", "uci/processed.va.data")
    folder = write("1. age, in years\n", "uci/heart-disease.names").parent
    assert plain(ri.load_clients(folder, label=4, missing="fill")) == {
        "processed.cleveland": ([[63, 1, 2], [67, 1, 3]], [0, 2]),
        "processed.va": ([[28, 0, 1]], [1]),
    }
