import numpy as np
import pytest

from raypipe.errors import InputError

TABLE = """\
Age,Patient ID,Stage,Sex,Days,Status,Arm
61,P00,Stage IIA,FEMALE,"1,200",1:DECEASED,None
[Not Available],P01,stage iv,M,300,Alive,Café
70,P02,IIIB,male,450,Dead,Cafe\u0301
55,P03,[Unknown],F,-3,0,café
49,ELSEWHERE,I,F,unclear,maybe,none
"""
OS = {"OS": {"time": "days", "event": "status"}}


@pytest.fixture
def read(write, matrix, ingest):
    return lambda text=TABLE, **study: ingest(
        matrix(samples=5), clinical=write("c.csv", text), **study
    )


def test_values_are_read_as_clinicians_write_them(read):
    ingested = read(endpoints=OS, covariates=["age", "stage", "sex"], labels=["arm"])

    clinical = ingested.outcomes.clinical
    np.testing.assert_array_equal(clinical["age"], [61, np.nan, 70, 55, np.nan])
    assert clinical["stage"].dropna().tolist() == ["II", "IV", "III"]
    assert clinical["sex"].nunique() == 2
    assert clinical["arm"].dropna().tolist() == ["None", "Café", "Café", "Café"]
    expected = [[1200, 1], [300, 0], [450, 1], [np.nan] * 2, [np.nan] * 2]
    np.testing.assert_array_equal(ingested.outcomes.endpoints["OS"], expected)
    assert any("negative" in text and "P03" in text for text in map(str, ingested.audit.warnings))


@pytest.mark.parametrize(
    ("choice", "kept"),
    [
        ({"where": {"stage": ["II", "III"]}}, ["P00", "P02"]),
        ({"where": {"stage": "IIIB", "sex": "Male"}}, ["P02"]),
        ({"where": {"stage": [4, 2]}}, ["P00", "P01"]),
        ({"include": ["P01", "P04", "P03"], "exclude": "P03"}, ["P01", "P04"]),
    ],
)
def test_samples_can_be_chosen(read, choice, kept):
    assert read(samples=choice).cohort.samples == kept


def test_a_misspelt_exclusion_is_reported(read):
    assert any(
        "P99" in str(warning) for warning in read(samples={"exclude": ["P99"]}).audit.warnings
    )


@pytest.mark.parametrize(
    ("text", "study", "message"),
    [
        (TABLE, {"labels": ["cms"]}, "`labels` names the column 'cms', which is not there"),
        (TABLE.replace("Alive", "2"), {"endpoints": OS}, "'Status' holds '2' for 'P01'"),
        (TABLE.replace("300", "a year"), {"endpoints": OS}, "'a year' is not a number"),
        (TABLE.replace(",P0", ",Q0"), {}, "no column holds the samples"),
        (TABLE + "70,P02,IIIB,male,451,Dead,\n", {"endpoints": OS}, "'P02' has several rows"),
        (TABLE.replace("Arm", "Age"), {"covariates": ["Age"]}, "two columns are named 'Age'"),
    ],
)
def test_what_cannot_be_interpreted_is_refused(read, text, study, message):
    with pytest.raises(InputError, match=rf"c\.csv: .*{message}"):
        read(text, **study)


def test_gdc_repeats_rows_and_splits_the_time_over_two_columns(read):
    text = (
        "case_id,death,follow_up,vital_status,treatment\n"
        "P00,10,'--,Dead,drug\nP00,10,'--,Dead,radiation\nP01,'--,20,Alive,drug\n"
    )

    ingested = read(
        text, endpoints={"OS": {"time": ["death", "follow_up"], "event": "vital_status"}}
    )

    np.testing.assert_array_equal(ingested.outcomes.endpoints["OS"][:2], [[10, 1], [20, 0]])
