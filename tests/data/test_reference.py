import gzip
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pandas as pd
import pytest

from raypipe.errors import InputError
from raypipe.io.reference import MIRROR_VARIABLE

PID = "c2.cp.pid.v2024.1.Hs.symbols.gmt"
# Made-up rows under the headers that the publishers use.
PUBLISHED = {
    PID: "PID_ONE\thttps://example.org\tTP53\tEGFR\tMYC\n",
    "hgnc_complete_set_2026-07-07.txt": (
        "hgnc_id\tsymbol\tname\tlocation\talias_symbol\tprev_symbol\tentrez_id\tensembl_gene_id\n"
        'HGNC:1\tTP53\tone, two\t17p13.1\t"p53|LFS1"\t\t7157\tENSG00000141510\n'
        'HGNC:2\tEGFR\tthree\t7p11.2\t\t"ERBB|OLD"\t1956\tENSG00000146648\n'
        "HGNC:3\tMYC\tfour\t8q24.21\t\t\t4609\tENSG00000136997\n"
        "HGNC:4\tAR\tfive\tXq12\t\t\t367\t\n"
    ),
    "HM450.hg38.manifest.gencode.v36.tsv.gz": (
        "CpG_chrm\tCpG_beg\tCpG_end\tprobe_strand\tprobeID\tgenesUniq\tgeneNames\n"
        "chr17\t1\t3\t+\tcg00000001\tTP53;WRAP53\tTP53;TP53;WRAP53\n"
        "chrX\t1\t3\t-\tcg00000002\tNA\tNA\n"
    ),
    "hsa_MTI.csv": "miRTarBase ID,miRNA,Species (miRNA),Target Gene\nM1,hsa-miR-21-5p,hsa,MYC\n",
    "9606.protein.links.v12.0.txt.gz": (
        "protein1 protein2 combined_score\n9606.ENSP1 9606.ENSP2 900\n9606.ENSP2 9606.ENSP1 900\n"
        "9606.ENSP1 9606.ENSP3 200\n"
    ),
    "9606.protein.info.v12.0.txt.gz": (
        "#string_protein_id\tpreferred_name\tprotein_size\tannotation\n"
        '9606.ENSP1\tTP53\t393\tThe 5" end; more\n9606.ENSP2\tOLD\t9\tx\n9606.ENSP3\tMYC\t9\tx\n'
    ),
    "Homo_sapiens.GRCh38.112.gtf.gz": "#!genome-build GRCh38.p14\n"
    + "".join(
        f'1\thavana\t{what}\t{at}\t{at + 9}\t.\t+\t.\tgene_id "ENSG{at:011}"; gene_name "{gene}";\n'
        for at, gene in ((10, "TP53"), (110, "EGFR"), (210, "MYC"))
        for what in ("gene", "exon")
    ),
}


@pytest.fixture
def requested(monkeypatch):
    """Serve the published files on loopback, and return the list of those asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(name := self.path.lstrip("/"))
            body = PUBLISHED.get(name, "<html>Please log in</html>").encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(gzip.compress(body) if name.endswith(".gz") else body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv(MIRROR_VARIABLE, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield asked
        server.shutdown()


def test_the_default_gene_sets_are_downloaded_once_and_recorded(requested, matrix, ingest):
    for _ in range(2):
        read = ingest(matrix(["TP53", "EGFR", "MYC"]), pathways=True)

    assert requested == [PID]
    (record,) = (file for file in read.audit.inputs if file.licence)
    assert record.sha256 == hashlib.sha256(PUBLISHED[PID].encode()).hexdigest()
    assert "CC BY 4.0" in record.licence


def test_every_table_is_read_in_its_publishers_layout(requested, matrix, ingest):
    segments = pd.DataFrame(
        {"sample": ["P00", "P01"], "chr": 1, "start": 1, "end": 99, "value": [1, 0]}
    )
    assays = {
        "expression": matrix(["7157", "1956", "4609", "367"]),
        "methylation": matrix(["cg00000001", "cg00000002"]) / 20,
        "mirna": matrix(["hsa-mir-21", "hsa-mir-22"]),
        "copy_number": {"path": segments, "genome": "GRCh38"},
    }

    cohort = ingest(assays, pathways=True, network=True).cohort

    assert sorted(requested) == sorted(PUBLISHED)
    members = {
        name: np.take(cohort.assays[name].features, at).tolist()
        for name, at in cohort.pathways["PID_ONE"].items()
    }
    assert members == {
        "copy_number": ["TP53"],
        "expression": ["EGFR", "MYC", "TP53"],
        "methylation": ["cg00000001"],
        "mirna": ["hsa-mir-21"],
    }
    assert cohort.assays["expression"].discovery.tolist() == [False, True, True, True]
    assert cohort.assays["methylation"].discovery.tolist() == [True, False]
    assert cohort.network.to_numpy().tolist() == [["EGFR", "TP53"]]


def test_nothing_is_downloaded_without_need(requested, simulation, ingest):
    ingest(simulation.assays)
    ingest(simulation.expression, gene_sets=simulation.gene_sets, pathways=True)
    ingest(**simulation.study(), pathways=True, network=True)

    assert requested == []


def test_a_login_page_is_not_cached(requested, matrix, ingest, tmp_path):
    with pytest.raises(InputError, match="could not be downloaded"):
        ingest(matrix(), gene_sets="hallmark", pathways=True)

    assert list((tmp_path / "cache").iterdir()) == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("methylation", r"https://\S+HM450\S+ .*`annotation\.probes: HM450"),
        ("mirna", r"https://\S+hsa_MTI\.csv .*`annotation\.mirna_targets: hsa_MTI\.csv`"),
    ],
)
def test_offline_the_message_names_the_file_and_its_setting(simulation, ingest, name, message):
    assays = {"expression": simulation.expression, name: simulation.assays[name]}

    with pytest.raises(InputError, match=message):
        ingest(assays, gene_sets=simulation.gene_sets, pathways=True)
