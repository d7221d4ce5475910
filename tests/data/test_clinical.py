import numpy as np
import pandas as pd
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


DAYS = np.arange(1, 21) * 150
DEAD = np.arange(20) % 2


@pytest.fixture
def survival(write, matrix, ingest):
    def endpoint(columns, time="t", separator=",", **options):
        table = pd.DataFrame({"status": np.where(DEAD, "Dead", "Alive"), **columns})
        table.index = matrix(samples=20).columns
        path = write("c.csv", table.to_csv(sep=separator))
        endpoints = {"OS": {"time": time, "event": "status", **options}}
        read = ingest(matrix(samples=20), clinical=path, endpoints=endpoints)
        return read.outcomes.endpoints.get("OS"), " ".join(map(str, read.audit.warnings))

    return endpoint


@pytest.mark.parametrize("filler", ["", "[Not Applicable]", "0", "-1"])
@pytest.mark.parametrize("time", ["death_days_to", "last_contact_days_to"])
def test_times_of_the_dead_and_of_the_living_are_joined(survival, time, filler):
    columns = {
        "death_days_to": np.where(DEAD, DAYS.astype(str), filler),
        "last_contact_days_to": np.where(
            DEAD & (DAYS > 500), filler, (DAYS - 90 * DEAD).astype(str)
        ),
        "days_to_diagnosis": 9_000,
        "year_of_death": 2015,
    }

    np.testing.assert_array_equal(survival(columns, time)[0], np.c_[DAYS, DEAD])


@pytest.mark.parametrize(
    ("columns", "named"),
    [
        ({"t": np.where(DEAD, DAYS, np.nan)}, "t has no time"),
        ({"t": np.where(DEAD, 0, DAYS)}, "t has no time"),
        ({"t": DAYS, "status": np.where(DEAD, "1", "")}, "'status' is empty"),
        ({"t": 20150101 + DAYS // 150}, "'t' holds dates"),
        ({"t": 1_012_015 + DAYS * 10_000}, "'t' holds dates"),
        ({"t": 42_000 + DAYS}, "'t' holds dates"),
        ({"t": 16_000 + DAYS}, "'t' holds dates"),
        ({"t": 2000 + DAYS // 150}, "'t' holds dates"),
    ],
)
def test_an_endpoint_that_would_mislead_is_left_out(survival, columns, named):
    endpoint, warnings = survival(columns)

    assert endpoint is None
    assert named in warnings


def test_one_date_among_durations_leaves_out_its_patient(survival):
    endpoint, warnings = survival({"t": [20150101, *DAYS[1:]]})

    assert endpoint["time"].max() == DAYS.max()
    assert "P00" in warnings


def test_long_follow_up_under_a_header_that_mentions_a_date_is_read(survival):
    endpoint, _ = survival({"days_from_diagnosis_date": 1_000 + DAYS}, "days_from_diagnosis_date")

    assert endpoint["time"].count() == 20


def test_a_time_to_death_from_a_later_start_replaces_no_follow_up(survival):
    columns = {"followup_days": DAYS, "days_relapse_to_death": np.where(DEAD, DAYS // 3, np.nan)}

    np.testing.assert_array_equal(survival(columns, "followup_days")[0]["time"], DAYS)


def test_ages_in_days_with_an_entry_are_no_dates(survival):
    endpoint, _ = survival({"t": 20_000 + DAYS, "from": 19_000}, entry="from")

    assert endpoint["time"].count() == 20


@pytest.mark.parametrize(
    ("mark", "others", "options", "factor"),
    [
        (",", {"bmi": "24.5"}, {}, 1),
        (".", {"bmi": "24,5"}, {}, 1),
        (",", {"bmi": "24,5"}, {}, 1e-3),
        (".", {}, {}, 1e-3),
        (",", {}, {"unit": "days"}, 1),
        (",", {}, {"unit": "years"}, 1e-3),
    ],
)
def test_the_file_or_the_unit_tells_thousands_from_decimals(
    survival, mark, others, options, factor
):
    times = [f"{day:,}".replace(",", mark) for day in DAYS + 1_001]

    endpoint, _ = survival({"t": times, **others}, separator=";", **options)

    np.testing.assert_allclose(endpoint["time"], (DAYS + 1_001) * factor)


def test_a_comma_that_nothing_explains_is_refused(survival):
    with pytest.raises(InputError, match=r"'1,151' may have.*`endpoints\.OS\.unit`"):
        survival({"t": [f"{day:,}" for day in DAYS + 1_001]})
