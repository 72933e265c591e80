"""What is not a respondent is never weighed, and no respondent is lost or turned away."""

import numpy as np
import pandas as pd
import pytest
from reference import DATA

from wdro_core import InputError
from wdro_core.files import TableFile, read_table

WANTED = ["sex", "income"]


@pytest.fixture
def people():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": range(1, 41),
            "name": [f"Person {number}" for number in range(40)],
            "sex": random.choice(["Female", "Male"], 40),
            "income": random.integers(900, 5000, 40),
            "pw": random.uniform(20, 60, 40).round(2),
        }
    )


@pytest.fixture
def read(tmp_path):
    def saved(*parts, name="s.csv", quote=None, **how):
        rows = [part if isinstance(part, pd.DataFrame) else pd.DataFrame([part]) for part in parts]
        table, path = pd.concat(rows), tmp_path / name
        writer = {"xlsx": table.to_excel, "parquet": table.to_parquet}.get(path.suffix[1:])
        (writer or table.to_csv)(path, index=False, **how)
        return read_table(TableFile(path, quote=quote), WANTED)

    return saved


@pytest.mark.parametrize("name", ["s.csv", "s.xlsx", "s.parquet"])
@pytest.mark.parametrize("label", [None, "Summe", "合計"])
def test_sums_and_averages_are_known_by_their_arithmetic(people, read, name, label):
    numbers = people[["income", "pw"]]
    for kind, figures in (("sums", numbers.sum()), ("averages", numbers.mean().round(2))):
        row = {**figures, "name": label}
        with pytest.raises(InputError, match=f"data row 41 .* the {kind} of other rows"):
            read(people, row, name=name)
        with pytest.raises(InputError, match=f"data row 1 .* the {kind} of other rows"):
            read(row, people, name=name)


def test_summaries_in_other_places_and_forms(people, read):
    sums = {"income": people.income.sum(), "pw": people.pw.sum()}
    first, rest = people[:15], people[15:]
    subtotals = [{"income": part.income.sum()} for part in (first, rest)]
    for parts, how in [
        ((people, {"id": 41, "name": "x", "sex": "Male", **sums}), {}),
        ((people, sums, {"income": people.income.median()}, {"income": 40}), {}),
        ((people, sums), {"sep": ";", "decimal": ","}),
        ((people, sums), {"float_format": "%.0f"}),
        ((people[["sex", "pw"]], {"pw": sums["pw"]}), {"float_format": "%.1f"}),
        ((first, subtotals[0], rest), {}),
        (
            (
                people[:2],
                {"pw": people.pw[:2].sum()},
                people[2:],
                {"pw": people.pw[2:].sum()},
                sums,
            ),
            {},
        ),
    ]:
        with pytest.raises(InputError, match="the sums of other rows"):
            read(*parts, **how)


def test_a_word_alone_makes_no_summary(people, read):
    people.loc[[0, 39], "name"] = "Sum", "Total"
    assert len(read(people.drop(columns="id"))) == 40


def test_real_and_lucky_rows_are_respondents(read):
    random = np.random.default_rng(1)
    schools = pd.read_csv(DATA / "apipop.csv")
    for rows in (3, 4, 6, 12, 50):
        for _ in range(4):
            assert len(read(schools.sample(rows, random_state=random))) == rows
            assert len(read(pd.DataFrame(random.integers(1, 6, (rows, 3)) * 1.0))) == rows
        steps = np.arange(1, rows + 1)
        assert len(read(pd.DataFrame({"id": steps, "a": steps / 7, "b": steps * 250}))) == rows
    assert len(read(pd.DataFrame({"count": [1000, 2000, 2000, 5000]}))) == 4


@pytest.mark.parametrize("name", ["s.csv", "s.xlsx"])
@pytest.mark.parametrize("import_ids", [0, 1])
def test_the_extra_header_rows_of_qualtrics_are_left_out(people, read, name, import_ids):
    people["ResponseId"] = [f"R_{number}" for number in range(40)]
    questions = {column: f"Your {column},\nplease?" for column in people}
    ids = {column: f'{{"ImportId":"{column}"}}' for column in people}
    table = read(questions, *[ids] * import_ids, people, name=name)
    assert table.numbers("income").tolist() == people.income.tolist()
    assert "more header row" in table.notes[0]


def test_a_header_repeated_by_joining_files_is_left_out(people, read):
    assert len(read(people, {column: column for column in people}, people)) == 80


def test_questions_and_footnotes_are_refused(people, read):
    with pytest.raises(InputError, match=r"data row 1 .* questions"):
        read({column: f"Your {column}?" for column in people}, people)
    with pytest.raises(InputError, match=r"data row 42 .* notes"):
        read(people, {"id": "Source: a poll"}, {"id": "Weights are provisional"})


@pytest.mark.parametrize("line", ["```", "-----", "\x1a"])
@pytest.mark.parametrize("columns", [["name", "sex", "income"], ["sex", "income"]])
def test_a_closing_line_of_signs_is_no_respondent(people, read, line, columns):
    with pytest.raises(InputError, match=r"data row 41 .* notes"):
        read(people[columns], {columns[0]: line})


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize(("opens", "closes"), [(3, 20), (3, 4), (0, 39)])
def test_two_stray_quotes_lose_no_rows(people, tmp_path, separator, opens, closes):
    people.loc[[opens, closes], "name"] = '"Bud', 'TV 55"'
    lines = (separator.join(map(str, row)) + "\n" for row in [people.columns, *people.to_numpy()])
    (tmp_path / "s.txt").write_text("".join(lines))
    with pytest.raises(InputError, match=f"line {opens + 2}: a quote .* up to {closes + 2}"):
        read_table(tmp_path / "s.txt", WANTED)
    table = read_table(TableFile(tmp_path / "s.txt", quote="none"), WANTED)
    assert table.text("name") == people.name.tolist()


def test_an_answer_of_several_lines_is_one_cell(people, read):
    people["comment"] = ["Hello\nwell, yes, no, maybe, so, thanks", *["fine"] * 39]
    assert read(people).text("comment") == people.comment.tolist()
    people.loc[0, "comment"] = "Pasted:\n1,Ann,Female,100,2,fine"
    assert read(people, quote='"').text("comment") == people.comment.tolist()
