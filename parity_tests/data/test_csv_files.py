"""One table, as people and programs save it."""

import re

import pytest

import refimpl as ri
from parity_tests.data.samples import plain

CLEAN = """site,outcome,body_mass,change,smoker,kind
Zürich,healed,3750,-1.5,TRUE,big one
007,worse,13250,2.25,FALSE,small one
Zürich,worse,980,0.5,FALSE,big one
"""
EXPECTED = {
    "007": ([[13250, 2.25, 0, 0, 1]], [1]),
    "Zürich": ([[3750, -1.5, 1, 1, 0], [980, 0.5, 0, 1, 0]], [0, 1]),
}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
HEADER, *ROWS = CLEAN.splitlines(keepends=True)


def load(path, **options):
    return ri.load_clients(path, **{"client": "site", "label": "outcome", **options})


SPELLINGS = {
    "clean": CLEAN,
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("3750", "3.750").replace("13250", "13.250"),
    "thousands commas": CLEAN.replace("3750", '"3,750"').replace("13250", '"13,250"'),
    "thousands spaces": EUROPEAN.replace("13250", "13\u202f250"),
    "a minus sign": CLEAN.replace("-", "−"),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "spaces and quotes": re.sub(r"[^,\n]+", r' "\g<0>"', CLEAN),
    "a title": "Outcome,,,,,\n\nExported:,today\n" + CLEAN,
    "Excel's separator line": "sep=;\n" + EUROPEAN,
    "a header in words": CLEAN.replace(HEADER, "Site ,OUTCOME,Body mass,Change,Smoker,Kind\n"),
    "empty rows": HEADER + "\n" + "  \n".join(ROWS) + ",,,,,\n , , , , , \n\n",
    "a separator after every line": CLEAN.replace("\n", ",\n"),
    "a separator after every row": HEADER + "".join(ROWS).replace("\n", ",\n"),
    "an index without a name": "," + HEADER + "".join(f"{i},{r}" for i, r in enumerate(ROWS)),
    "a first column named PK": "PK_id," + HEADER + "".join(f"9,{row}" for row in ROWS),
    "slips in categories": CLEAN.replace("FALSE,big one", "false,Big  One").replace(
        "7,worse", "7, Worse."
    ),
    "separate accents": CLEAN.replace("ü", "u\u0308"),
    "a separate accent": CLEAN.replace("Zürich,worse", "Zu\u0308rich,worse"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_give_the_clean_file_s_result(write, name):
    assert plain(load(write(SPELLINGS[name]))) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_encodings_give_the_clean_file_s_result(write, encoding):
    assert plain(load(write(CLEAN, encoding=encoding))) == EXPECTED


def test_the_first_accent_may_come_late(write):
    text = "site,outcome,x\n" + "a,0,1\n" * 50_000 + "Zürich,1,2\n"
    assert list(load(write(text))) == ["a", "Zürich"]


REFUSED = {
    "": "an empty file",
    HEADER: "a header without rows",
    CLEAN[:-20]: "row 4: expected 6 cells, as in the first row, got 3",
    CLEAN.replace("big one", '"big one', 1): "row 2: expected a closing quote",
    "Title\n\n" + CLEAN.replace("980", "980 g"): "row 6, column 'body_mass'.*'980 g'",
    re.sub(r"(\d{3,}),(?=[-\d])", r"$\1,", CLEAN): r"row 2, column 'body_mass'.*'\$3750'",
    CLEAN.replace("\n007", "\n  \n007").replace("980", "#DIV/0!"): "row 5.*#DIV/0!",
    CLEAN.replace("980", "1e99"): "row 4.*finite",
    CLEAN + "Total,,17980,1.25,,\n": "row 5.*totals",
    CLEAN + HEADER: "row 5.*expected a number",
    CLEAN.replace("change", "kind"): "'kind' twice",
    CLEAN.replace("outcome", "result"): "a column 'outcome', got the columns site, result",
    "site;outcome;x\na;0;1.234\n": "row 2, column 'x'.*1.234.*--decimal",
    "site;outcome;a;b;c;x\na;0;1,5;2,5;0.5;1.234\n": "column 'x'.*1.234.*--decimal",
    'site,outcome,x\na,0,"1,234"\n': "1,234.*--decimal",
    "just one column\n1\n": "cells between commas",
}


@pytest.mark.parametrize(("text", "message"), REFUSED.items(), ids=REFUSED.values())
def test_bad_files_are_refused_with_their_cause(write, text, message):
    with pytest.raises(ri.InputError, match=f"people.csv.*{message}"):
        load(write(text))


@pytest.mark.parametrize(("decimal", "value"), [(".", 1.25), (",", 1250)])
def test_the_option_settles_an_ambiguous_number(write, decimal, value):
    assert load(write("site;outcome;x\na;0;1.250\n"), decimal=decimal)["a"].x.item() == value


def test_a_column_s_own_decimal_mark_outweighs_the_table_s(write):
    text = "site;outcome;a;b;c\ns;0;1,5;2,5;1.250\ns;0;1,5;2,5;0.125\n"
    assert load(write(text))["s"].x[:, 2].tolist() == [1.25, 0.125]
