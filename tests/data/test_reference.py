"""Downloads, against a server on loopback that stands in for the publishers."""

import gzip
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.errors import InputError
from raypipe.io import reference
from raypipe.io.audit import Audit
from raypipe.io.reference import CACHE_VARIABLE, MIRROR_VARIABLE, PUBLICATIONS, Unavailable
from tests.support.processes import free_port

HGNC = "hgnc_complete_set_2026-07-07.txt"
EPIC_V2 = "EPICv2.hg38.manifest.gencode.v41.tsv.gz"
PID = "c2.cp.pid.v2024.1.Hs.symbols.gmt"
# Made-up rows under the headers that the publishers use.
PUBLISHED = {
    PID: "PID_ONE\thttps://example.org\tTP53\tEGFR\tMYC\n",
    HGNC: (
        "hgnc_id\tsymbol\tname\tlocation\talias_symbol\tprev_symbol\tentrez_id\tensembl_gene_id\n"
        'HGNC:1\tTP53\tone, two\t17p13.1\t"p53|LFS1"\t\t7157\tENSG00000141510\n'
        'HGNC:2\tEGFR\tthree\t7p11.2\t\t"ERBB|OLD"\t1956\tENSG00000146648\n'
        "HGNC:3\tMYC\tfour\t8q24.21\t\t\t4609\tENSG00000136997\n"
        "HGNC:4\tAR\tfive\tXq12\t\t\t367\t\n"
    ),
    "HM450.hg38.manifest.gencode.v41.tsv.gz": (
        "CpG_chrm\tCpG_beg\tCpG_end\tprobe_strand\tprobeID\tgenesUniq\tgeneNames\n"
        "chr17\t1\t3\t+\tcg00000001\tTP53;WRAP53\tTP53;TP53;WRAP53\n"
        "chrX\t1\t3\t-\tcg00000002\tNA\tNA\n"
    ),
    EPIC_V2: (
        "CpG_chrm\tprobeID\tgenesUniq\nchr7\tcg00000003_TC21\tEGFR\nchr8\tcg00000004_BC11\tMYC\n"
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


def content(name):
    text = PUBLISHED[name].encode()
    return gzip.compress(text, mtime=0) if name.endswith(".gz") else text


def reply(fault, body):
    """Return the status, headers and body of a server with this fault."""
    end_of_a_line = body[:-1].rfind(b"\n") + 1 or len(body) // 2
    status, body, length = {
        None: (200, body, len(body)),
        "busy": (429, b"", 0),
        "failing": (503, b"", 0),
        "absent": (404, b"", 0),
        "cut": (200, body[:-9], len(body)),
        "cut by a proxy": (200, body[:-14], len(body) - 14),
        "cut at a line, of unstated length": (200, body[:end_of_a_line], None),
        "page": (200, b"<html>miRNA, Target Gene, prev_symbol\n</html>\n", 46),
        "plain error": (200, b"Quota exceeded.\nTry later.\n", 27),
        "empty": (200, b"", 0),
    }[fault]
    headers = {"Content-Length": length, "Retry-After": 3 if fault == "busy" else None}
    return status, {name: value for name, value in headers.items() if value is not None}, body


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Serve the files with the `faults` that are left, and note what is `asked` and all `waits`."""
    state = SimpleNamespace(asked=[], faults=[], absent=set(), waits=[], cache=tmp_path / "cache")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.asked.append(name := self.path.lstrip("/"))
            if name in state.absent or name not in PUBLISHED:
                status, headers, body = reply("absent", b"")
            else:
                fault = state.faults.pop(0) if state.faults else None
                status, headers, body = reply(fault, content(name))
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    pinned = PUBLICATIONS["pid"].files[0]._replace(sha256=hashlib.sha256(content(PID)).hexdigest())
    monkeypatch.setitem(PUBLICATIONS, "pid", PUBLICATIONS["pid"]._replace(files=(pinned,)))
    monkeypatch.setattr(reference, "time", SimpleNamespace(sleep=state.waits.append))
    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        monkeypatch.setenv(CACHE_VARIABLE, str(state.cache))
        monkeypatch.setenv(MIRROR_VARIABLE, f"http://127.0.0.1:{listener.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=listener.serve_forever, args=(0.001,)).start()
        yield state
        listener.shutdown()


def default_run(assays, **study):
    """Read a study as `method: auto` does."""
    return read_study(load_study({"assays": assays, **study}), needs_pathways=True, may_lack=True)


def features_in(cohort, pathway):
    members = cohort.pathways[pathway].items()
    return {name: np.take(cohort.assays[name].features, at).tolist() for name, at in members}


FAULTS = ["busy", "failing", "cut", "cut by a proxy", "cut at a line, of unstated length"]
FAULTS += ["page", "plain error", "empty"]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["pid", "hgnc", "450k", "mirtarbase"])
def test_a_bad_reply_is_never_kept_and_a_later_good_one_is(server, name, fault):
    server.faults += [fault] * 7

    with pytest.raises(Unavailable, match=PUBLICATIONS[name].files[0].url):
        reference.obtain(name, Audit())
    assert list(server.cache.glob("*")) == []
    assert server.waits == ([3, 3, 4, 8] if fault == "busy" else [1, 2, 4, 8])

    reference.obtain(name, Audit())
    (kept,) = server.cache.iterdir()
    assert kept.read_bytes() == content(kept.name)


@pytest.mark.parametrize("name", ["pid", "hgnc", "450k"])
def test_a_damaged_file_in_the_cache_is_replaced(server, name):
    path = server.cache / PUBLICATIONS[name].files[0].name
    server.cache.mkdir()
    path.write_bytes(content(path.name)[:-14])

    assert reference.obtain(name, Audit()) == [str(path)]
    assert path.read_bytes() == content(path.name)


def test_a_server_that_is_down_is_given_up_soon_and_its_password_is_not_shown(server, monkeypatch):
    monkeypatch.setenv(MIRROR_VARIABLE, f"http://me:secret@127.0.0.1:{free_port()}")

    with pytest.raises(Unavailable, match="no connection") as raised:
        reference.obtain("pid", Audit())

    assert server.waits == [1]
    assert "secret" not in str(raised.value)


def test_a_cache_that_cannot_be_written_is_named_as_the_cause(server):
    server.cache.write_text("a file where the folder should be")

    with pytest.raises(Unavailable, match="cache cannot be written"):
        reference.obtain("pid", Audit())


def test_the_default_gene_sets_are_downloaded_once_and_recorded(server, matrix, ingest):
    for _ in range(2):
        read = ingest(matrix(["TP53", "EGFR", "MYC"]), pathways=True)

    assert server.asked == [PID, HGNC]
    record, _ = (file for file in read.audit.inputs if file.licence)
    assert record.sha256 == hashlib.sha256(PUBLISHED[PID].encode()).hexdigest()
    assert "CC BY 4.0" in record.licence


def test_every_table_is_read_in_its_publishers_layout(server, matrix, ingest):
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

    assert sorted(server.asked) == sorted(PUBLISHED.keys() - {EPIC_V2})
    assert features_in(cohort, "PID_ONE") == {
        "copy_number": ["TP53"],
        "expression": ["EGFR", "MYC", "TP53"],
        "methylation": ["cg00000001"],
        "mirna": ["hsa-mir-21"],
    }
    assert cohort.assays["expression"].discovery.tolist() == [False, True, True, True]
    assert cohort.assays["methylation"].discovery.tolist() == [True, False]
    assert cohort.network.to_numpy().tolist() == [["EGFR", "TP53"]]


def test_nothing_is_downloaded_without_need(server, simulation, ingest):
    ingest(simulation.assays)
    ingest(simulation.expression, gene_sets=simulation.gene_sets, pathways=True)
    ingest(**simulation.study(), pathways=True, network=True)

    assert server.asked == []


@pytest.mark.parametrize("own_table", [False, True])
def test_a_retired_symbol_joins_downloaded_gene_sets_and_keeps_its_name(server, matrix, own_table):
    genes = ["TP53", "ERBB", "MYC"]
    annotation = {"genes": pd.DataFrame({"symbol": genes})} if own_table else {}

    cohort = default_run({"expression": matrix(genes)}, annotation=annotation).cohort

    assert features_in(cohort, "PID_ONE") == {"expression": ["ERBB", "MYC", "TP53"]}
    assert cohort.gene_sets == {"PID_ONE": ["ERBB", "MYC", "TP53"]}


def test_probes_of_epic_v2_fetch_that_array_alone(server, matrix):
    probes = ["cg00000003_TC21", "cg00000003_TC22", "cg00000004_BC11"]

    cohort = default_run({"methylation": matrix(probes) / 20}).cohort

    assert features_in(cohort, "PID_ONE") == {"methylation": probes}
    assert sorted(server.asked) == sorted([PID, EPIC_V2, HGNC])


@pytest.fixture
def three_assays(matrix):
    return {
        "expression": matrix(["TP53", "EGFR", "MYC"]),
        "methylation": matrix(["cg00000003_TC21", "cg00000004_BC11"], seed=1) / 20,
        "mirna": matrix(["hsa-mir-21", "hsa-mir-22"], seed=2),
    }


@pytest.mark.parametrize(
    ("name", "mapped"),
    [
        ("pid", set()),
        ("hgnc", {"expression", "methylation", "mirna"}),
        ("epicv2", {"expression", "mirna"}),
        ("mirtarbase", {"expression", "methylation"}),
    ],
)
def test_a_default_run_goes_on_without_a_table_unless_it_names_it(
    server, three_assays, name, mapped
):
    (file,), _, setting = PUBLICATIONS[name]
    server.absent.add(file.name)

    partial = default_run(three_assays)
    with pytest.raises(Unavailable, match=f"`{setting}: {file.name}`"):
        section, _, key = setting.partition(".")
        default_run(three_assays, **{section: {key: name} if key else name})
    server.absent.clear()
    whole = default_run(three_assays)

    assert set(partial.cohort.pathways.get("PID_ONE", ())) == mapped
    assert set(partial.cohort.assays) == set(three_assays)
    assert "result is partial" in str(partial.audit.warnings[0])
    assert (reference.missing(partial.audit), reference.missing(whole.audit)) == ([name], [])


def test_own_gene_sets_that_only_a_missing_table_could_join_do_not_end_a_default_run(
    server, matrix
):
    server.absent.add(HGNC)
    entrez, sets = matrix(["7157", "1956", "4609"]), {"one": ["TP53", "EGFR", "MYC"]}

    read = default_run({"expression": entrez}, gene_sets=sets)

    assert (read.cohort.pathways, reference.missing(read.audit)) == ({}, ["hgnc"])


def test_offline_every_missing_file_is_listed_at_once(server, three_assays, ingest):
    server.absent.update(PUBLISHED)

    with pytest.raises(Unavailable) as raised:
        ingest(three_assays, pathways=True, network=True)

    listed = [name for name, one in PUBLICATIONS.items() if one.files[-1].url in str(raised.value)]
    assert listed == ["pid", "hgnc", "epicv2", "mirtarbase", "string"]


def test_what_fetch_returns_serves_the_study_without_a_server(server, three_assays):
    fetched = reference.fetch(default_run(three_assays).audit)
    server.asked.clear()

    assert reference.missing(default_run(three_assays).audit) == server.asked == []
    assert sorted(fetched) == sorted(server.cache.iterdir())


def test_fetch_without_a_study_gets_what_it_can_and_lists_the_rest(server):
    with pytest.raises(InputError, match=r"(?s)h\.all.*GRCh37.*HM27"):
        reference.fetch()

    assert {path.name for path in server.cache.iterdir()} == set(PUBLISHED)
