import numpy as np
import pandas as pd
import pytest

from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.data.mutations import variant_class
from raypipe.errors import InputError

CLASSES = {
    "": "Silent, 3'UTR, 5'Flank, IGR, RNA, Intron, Splice_Region, synonymous SNV, UTR5, intronic, "
    "ncRNA_splicing, upstream;downstream, stop_retained_variant, "
    "non_coding_transcript_exon_variant, "
    "splice_donor_5th_base_variant&intron_variant, TF_binding_site_variant, SYNONYMOUS_CODING, "
    "5_prime_UTR_premature_start_codon_gain_variant, Substitution - coding silent, lincRNA, WT",
    "Missense": "Missense_Mutation, nonsynonymous SNV, NON_SYNONYMOUS_CODING, "
    "missense_variant&splice_region_variant, Substitution - Missense",
    "Nonsense": "Nonsense_Mutation, stopgain, stop_gained&NMD_transcript_variant",
    "Frameshift": "Frame_Shift_Del, frameshift insertion, Deletion - Frameshift",
    "In-frame": "In_Frame_Ins, nonframeshift deletion, disruptive_inframe_deletion",
    "Splice site": "Splice_Site, splicing, exonic;splicing, splice_acceptor_variant&intron_variant",
    "Other": "Nonstop_Mutation, Translation_Start_Site, stoploss, protein_altering_variant",
}


@pytest.mark.parametrize("expected", CLASSES)
def test_the_terms_of_each_annotator_get_their_class(expected):
    terms = CLASSES[expected].split(", ")

    assert {term: variant_class(term) for term in terms} == dict.fromkeys(terms, expected)


def maf(rows, *more):
    columns = ["Tumor_Sample_Barcode", "Hugo_Symbol", "Variant_Classification", *more]
    return pd.DataFrame([row.split(",") for row in rows.split()], columns=columns)


def mutated(read):
    assay = read.cohort.assays["mutations"]
    table = pd.DataFrame(assay.values, read.cohort.samples, assay.features)
    return {sample: " ".join(row.index[row == 1]) for sample, row in table.iterrows()}


def test_annovars_own_table_is_read(write, ingest):
    text = (
        "Sample,Func.refGene,Gene.refGene,ExonicFunc.refGene\nP1,exonic,TP53,stopgain\n"
        "P1,UTR3,APC,.\nP2,splicing,APC(NM_000038),.\nP2,exonic,TP53,synonymous SNV\n"
        "P3,intergenic,MYC;PVT1,.\n"
    )

    read = ingest({"mutations": write("multianno.csv", text)})

    assert mutated(read) == {"P1": "TP53", "P2": "APC", "P3": ""}


def test_rows_without_a_variant_only_say_that_a_sample_was_sequenced(write, ingest):
    rows = maf("P1,TP53,Missense P2,NA,NA P3,-,- P4,TP53,NA P5,#N/A,Missense P6,TP53,odd")
    text = "#sequenced_samples: P1 P7\n" + rows.to_csv(sep="\t", index=False)

    read = ingest({"mutations": write("m.maf", text)})

    assert mutated(read) == {f"P{i}": "TP53" if i in (1, 6) else "" for i in range(1, 8)}
    assert "unknown class count as changing the protein: odd." in str(read.audit.warnings[0])


def test_only_calls_that_passed_count_unless_all_are_asked_for(ingest):
    filters = ["Pass.", ".", "", "wga", "Tier2", "germline;weak_evidence", "oxog;wga", "REJECT"]
    rows = maf(" ".join(f"P{i},TP53,Missense,{text}" for i, text in enumerate(filters)), "Filter")
    rows.loc[9] = "P0", "APC", "Missense", "PASS"

    def carriers(**options):
        found = mutated(ingest({"mutations": {"path": rows, **options}}))
        return ["TP53" in genes for genes in found.values()]

    assert carriers() == [True] * 5 + [False] * 3
    assert carriers(variants="all") == [True] * 8
    with pytest.raises(InputError, match=r"no call passed.*`variants: all`"):
        ingest({"mutations": rows[5:8]})


def test_the_cohort_keeps_each_variant_once_with_its_class(ingest):
    rows = maf(
        "TCGA-AA-0001-01A,TP53,Missense,5 TCGA-AA-0001-01A,TP53,Nonsense,5 "
        "TCGA-AA-0001-01A,tp53,Missense,9 TCGA-AA-0001-06A,APC,Missense,1 "
        "TCGA-AA-0002-01A,APC,In_Frame_Del,1 TCGA-AA-0002-01A,TP53,Silent,7",
        "Start_Position",
    )

    cohort = ingest({"mutations": {"path": rows, "territory": 38}}).cohort

    assay = cohort.from_parts(cohort.to_parts()).assays["mutations"]
    assert (assay.features, assay.territory) == (["APC", "TP53"], 38)
    assert assay.variants.to_numpy().tolist() == [
        ["TCGA-AA-0001", 1, "Missense"],
        ["TCGA-AA-0001", 1, "Nonsense"],
        ["TCGA-AA-0002", 0, "In-frame"],
    ]
    assert len(cohort.subset(np.array([1])).assays["mutations"].variants) == 1


@pytest.mark.parametrize(
    ("burden", "options", "unsequenced"),
    [
        (60, {}, 12),
        (8, {}, 12),
        (1.5, {}, 0),
        (60, {"blank_samples": "wild_type"}, 0),
        (60, {"sequenced": ["P00", "P01"]}, 10),
    ],
)
def test_blank_columns_are_wild_type_only_where_tumours_have_few_mutations(
    matrix, ingest, burden, options, unsequenced
):
    frame = 0 * matrix(300, 60) + (np.random.default_rng(0).random((300, 60)) < burden / 300)
    frame.iloc[:, :12] = 0

    read = ingest({"expression": matrix(samples=60), "mutations": {"path": frame, **options}})

    assert len(read.cohort.samples) == 60
    assert (~read.cohort.assays["mutations"].measured).sum() == unsequenced


@pytest.mark.parametrize("in_the_file", [False, True])
def test_a_panel_of_unknown_genes_covers_those_mutated_on_it(ingest, table_of, in_the_file):
    rows = maf(
        "P1,TP53,Missense,SMALL P2,KRAS,Missense,SMALL P3,TTN,Missense,WES P4,TP53,Missense,WES",
        "SEQ_ASSAY_ID",
    )
    panels = {"path": rows.iloc[:, :3], "sample_panels": {"p1": "SMALL", "P2": "SMALL"}}

    read = ingest({"mutations": rows if in_the_file else panels})

    expected = [[0, 1, 0, 0], [1, 0, 0, 1], [np.nan, np.nan, 1, 0]]
    np.testing.assert_array_equal(table_of(read, "mutations"), expected)


def test_a_cbioportal_profile_is_chosen_by_its_patients(tmp_path, write, matrix):
    profiles = {
        "long_but_few": ("CONTINUOUS", matrix(900, 5)),
        "padded": ("CONTINUOUS", matrix(300, 6).reindex(columns=matrix(1, 40).columns)),
        "wanted": ("CONTINUOUS", matrix(20, 28)),
        "z": ("Z-SCORE", matrix(50, 30) - 8),
    }
    for name, (datatype, frame) in profiles.items():
        write(f"data_{name}.txt", frame.to_csv(sep="\t", na_rep="NA"))
        write(
            f"meta_{name}.txt",
            f"genetic_alteration_type: MRNA_EXPRESSION\ndatatype: {datatype}\n"
            f"data_filename: data_{name}.txt\n",
        )

    read = read_study(load_study(tmp_path), needs_pathways=False)

    assert read.cohort.assays["expression"].values.shape == (28, 20)


def segments(rows):
    table = pd.DataFrame(rows, columns=["ID", "chrom", "loc.start", "loc.end", "seg.mean"])
    return table.assign(**{end: table[end] * 10**6 for end in ("loc.start", "loc.end")})


@pytest.mark.parametrize(("gain", "loss", "expected"), [(0.6, -1, [0.6, -1]), (4, 1, [1, -1])])
def test_a_list_of_gains_and_losses_is_neutral_elsewhere(ingest, table_of, gain, loss, expected):
    rows = segments([("P1", 8, 50, 140, gain), ("P2", 3, 1, 80, loss), ("P3", 8, 1, 52, loss)])

    read = ingest({"copy_number": rows})

    values, loci = table_of(read, "copy_number"), read.cohort.assays["copy_number"].loci
    by_arm = values.groupby(loci["arm"].to_numpy()).median().stack()
    assert len(by_arm) == 3 * 44
    assert by_arm[by_arm != 0].to_dict() == pytest.approx(
        {("8q", "P1"): expected[0], ("3p", "P2"): expected[1], ("8p", "P3"): expected[1]}
    )
    gappy = ingest({"copy_number": {"path": rows, "unlisted": "missing"}})
    assert table_of(gappy, "copy_number").loc["chr8:060Mb"].isna().tolist() == [False, True, True]


def test_a_file_with_neutral_segments_keeps_its_gaps(ingest, table_of):
    rows = segments([("P1", 8, 0, 50, 0.01), ("P2", 8, 0, 50, 0.5), ("P3", 8, 50, 140, 0.02)])

    assert table_of(ingest({"copy_number": rows}), "copy_number").isna().any(axis=1).all()


def test_positions_outrank_a_declared_build(ingest):
    hg38 = segments([(name, 17, 0, 83, value) for name, value in (("P1", 0), ("P2", 1))])

    read = ingest({"copy_number": {"path": hg38, "genome": "hg19"}})

    assert "were read as hg38" in str(read.audit.warnings[0])
    with pytest.raises(InputError, match="fit hg18 or hg19: set `genome`"):
        ingest(
            {"copy_number": {"path": hg38.assign(chrom=9, **{"loc.end": 14e7}), "genome": "hg38"}}
        )


@pytest.mark.parametrize(
    ("names", "table"),
    [
        (["3p21.1", "Xq13", "peak"], None),
        (["chr3:52000000-53000000", "chrX:70000000-71000000", "peak"], None),
        (["BAP1", "MED12", "peak"], {"location": ["3p21.1", "Xq13.1"]}),
        (
            ["BAP1", "MED12", "peak"],
            {"chr": ["3", "X"], "start": [52e6, 71e6], "end": [53e6, 72e6]},
        ),
    ],
)
def test_copy_number_features_know_their_arms(matrix, ingest, names, table):
    genes = [pd.DataFrame({"symbol": names[:2], **table})] if table else []

    read = ingest({"copy_number": matrix(names) - 8}, annotation={"genes": genes})

    assert read.cohort.assays["copy_number"].loci["arm"].tolist() == ["3p", "Xq", ""]
