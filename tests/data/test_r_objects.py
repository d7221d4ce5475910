"""Files that R itself writes."""

import shutil
import subprocess

import numpy as np
import pytest

from raypipe.errors import InputError
from raypipe.io.matrix import read_sample_table

VALUES = np.arange(1, 13).reshape(3, 4).T + 0.5
PLAIN = """
m <- matrix(1:12 + .5, 4, dimnames = list(c("EGFR", "KRAS", "MYC", "TP53"), c("007", "a", "b")))
p <- data.frame(age = c(50L, NA, 70L), arm = factor(c("y", NA, "x")), row.names = colnames(m),
                dead = c(TRUE, NA, FALSE), seen = as.Date("2015-01-01"))
saveRDS(m, "matrix.rds")
saveRDS(t(m), "turned.RDS", compress = FALSE, version = 2)
saveRDS(as.data.frame(m), "frame.rds", compress = "bzip2")
saveRDS(data.frame(gene = rownames(m), m, row.names = NULL, check.names = FALSE), "column.rds")
saveRDS(as.data.frame(as.table(m), responseName = "value"), "long.rds")
saveRDS(list(expression = m, protein = m + 1), "list.rds")
f <- compiler::cmpfun(function(x) x); fit <- lm(age ~ 1, p)
save(m, p, f, fit, file = "workspace.RData", compress = "xz")
other <- m + 1; save(m, other, file = "two.rda")
saveRDS(fit$call, "call.rds")
"""
CONTAINERS = """
suppressMessages({library(Biobase); library(SummarizedExperiment)})
saveRDS(ExpressionSet(m, AnnotatedDataFrame(p)), "eset.rds")
counts <- m; storage.mode(counts) <- "integer"; counts[1, 1] <- NA
saveRDS(SummarizedExperiment(list(log = m, counts = counts), colData = p), "se.rds")
ranges <- setNames(GRanges("chr1", IRanges(1:4, width = 5)), rownames(m))
sparse <- Matrix::Matrix(unname(m), sparse = TRUE)
saveRDS(SummarizedExperiment(list(sparse), colData = p, rowRanges = ranges), "ranged.rds")
data(sample.ExpressionSet); save(sample.ExpressionSet, file = "biobase.rda")
write.csv(exprs(sample.ExpressionSet), "biobase.csv")
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    if shutil.which("Rscript") is None:
        pytest.skip("R is not installed")
    folder = tmp_path_factory.mktemp("r")
    (folder / "write.R").write_text(f"{PLAIN}try({{{CONTAINERS}}})")
    subprocess.run(["Rscript", "write.R"], cwd=folder, check=True, capture_output=True)

    def path(name):
        if name in CONTAINERS and not (folder / "eset.rds").exists():
            pytest.skip("R lacks Biobase or SummarizedExperiment")
        return folder / name

    return path


@pytest.mark.parametrize(
    "name",
    [
        *(f"{kind}.rds" for kind in ("matrix", "frame", "column", "long", "list")),
        *("turned.RDS", "workspace.RData", "eset.rds", "se.rds", "ranged.rds"),
    ],
)
def test_every_object_gives_the_matrix(saved, ingest, table_of, name):
    read = table_of(ingest(saved(name)))

    assert (list(read.index), list(read)) == (["EGFR", "KRAS", "MYC", "TP53"], ["007", "a", "b"])
    np.testing.assert_array_equal(read, VALUES)


@pytest.mark.parametrize("name", ["workspace.RData", "eset.rds", "se.rds"])
def test_the_same_file_gives_the_clinical_table(saved, ingest, name):
    clinical = ingest(saved(name), clinical=saved(name)).outcomes.clinical

    assert clinical.iloc[[0, 2]].to_numpy().tolist() == [
        [50, "y", "TRUE", "2015-01-01"],
        [70, "x", "FALSE", "2015-01-01"],
    ]
    assert clinical.iloc[1, :3].isna().all()


def test_a_layer_of_whole_numbers_keeps_its_gap(saved, ingest, table_of):
    read = table_of(ingest({"expression": {"path": saved("se.rds"), "layer": "counts"}}))

    np.testing.assert_array_equal(read.iloc[:, 0], [np.nan, 2, 3, 4])
    with pytest.raises(InputError, match=r"`layer` to one of \['log', 'counts'\]"):
        ingest({"expression": {"path": saved("se.rds"), "layer": "tpm"}})


def test_biobases_own_example_equals_what_r_exports(saved):
    tables = [read_sample_table(saved(name)) for name in ("biobase.rda", "biobase.csv")]

    np.testing.assert_allclose(*tables)


def test_several_tables_need_a_name(saved, ingest, table_of):
    with pytest.raises(InputError, match=r"two\.rda: it holds several tables \(m, other\)"):
        ingest(saved("two.rda"))
    read = ingest({"expression": {"path": saved("two.rda"), "object": "other"}})
    np.testing.assert_array_equal(table_of(read), VALUES + 1)


def test_what_holds_no_table_is_refused(saved, ingest, write):
    cut = write("cut.rds", saved("matrix.rds").read_bytes()[:-30])
    cases = {
        saved("call.rds"): "no matrix",
        cut: "cut short",
        write("a.rds", "a,b"): "not an R file",
    }

    for path, cause in cases.items():
        with pytest.raises(InputError, match=cause):
            ingest(path)
