"""Published reference tables, downloaded once to a cache."""

import os
from dataclasses import dataclass
from pathlib import Path

from raypipe.errors import InputError
from raypipe.io import files
from raypipe.io.audit import Audit

CACHE_VARIABLE = "RAYPIPE_CACHE"
MIRROR_VARIABLE = "RAYPIPE_MIRROR"


class Unavailable(InputError):
    """A published table that is not in the cache and cannot be downloaded."""


@dataclass(frozen=True)
class Publication:
    """The addresses of one table's files, its licence, and the setting that takes a copy."""

    urls: tuple[str, ...]
    licence: str
    setting: str


def _msigdb(collection: str) -> Publication:
    folder = "https://data.broadinstitute.org/gsea-msigdb/msigdb/release/2024.1.Hs"
    url = f"{folder}/{collection}.v2024.1.Hs.symbols.gmt"
    return Publication((url,), "MSigDB, Broad Institute, CC BY 4.0", "gene_sets")


def _infinium(array: str) -> Publication:
    folder = "https://github.com/zhou-lab/InfiniumAnnotationV1/raw/main/Anno"
    url = f"{folder}/{array}/{array}.hg38.manifest.gencode.v36.tsv.gz"
    licence = "Zhou lab Infinium annotation; terms as its repository states, cite Zhou 2017"
    return Publication((url,), licence, "annotation.probes")


def _ensembl(path: str) -> Publication:
    url = f"https://ftp.ensembl.org/pub/{path}"
    return Publication((url,), "Ensembl, no restrictions on use", "annotation.genes")


_HGNC = "https://storage.googleapis.com/public-download-files/hgnc/archive/archive/quarterly/tsv"
_STRING = "https://stringdb-downloads.org/download"
PUBLICATIONS = {
    "pid": _msigdb("c2.cp.pid"),
    "hallmark": _msigdb("h.all"),
    "reactome": _msigdb("c2.cp.reactome"),
    "hgnc": Publication(
        (f"{_HGNC}/hgnc_complete_set_2026-07-07.txt",), "HGNC, CC0 1.0", "annotation.genes"
    ),
    "hg19": _ensembl("grch37/release-87/gtf/homo_sapiens/Homo_sapiens.GRCh37.87.gtf.gz"),
    "hg38": _ensembl("release-112/gtf/homo_sapiens/Homo_sapiens.GRCh38.112.gtf.gz"),
    "27k": _infinium("HM27"),
    "450k": _infinium("HM450"),
    "epic": _infinium("EPIC"),
    "mirtarbase": Publication(
        ("https://awi.cuhk.edu.cn/miRTarBase/downloads/files/10.0/hsa_MTI.csv",),
        "miRTarBase 10.0; terms as its site states",
        "annotation.mirna_targets",
    ),
    "string": Publication(
        (
            f"{_STRING}/protein.links.v12.0/9606.protein.links.v12.0.txt.gz",
            f"{_STRING}/protein.info.v12.0/9606.protein.info.v12.0.txt.gz",
        ),
        "STRING 12.0, CC BY 4.0",
        "annotation.network",
    ),
}


def obtain(source: files.Source, audit: Audit, *, purpose: str = "") -> list[files.Source]:
    """Return the user's own source, or the cached files of the publication that it names."""
    if not isinstance(source, str) or source not in PUBLICATIONS:
        audit.record(source)
        return [source]
    publication = PUBLICATIONS[source]
    paths = [_download(url, publication, purpose) for url in publication.urls]
    for url, path in zip(publication.urls, paths, strict=True):
        audit.record(path, name=url, licence=publication.licence)
    return list(paths)


def _download(url: str, publication: Publication, purpose: str) -> str:
    import pooch

    filename = url.rpartition("/")[2]
    cache = Path(os.environ.get(CACHE_VARIABLE) or pooch.os_cache("raypipe"))
    if (cache / filename).is_file():
        return str(cache / filename)
    if mirror := os.environ.get(MIRROR_VARIABLE):
        url = f"{mirror.rstrip('/')}/{filename}"

    def fetch(url: str, output: str, _: object) -> None:
        pooch.HTTPDownloader(timeout=(10, 60))(url, output, None)
        # A proxy's or a portal's page must not stay in the cache as the table.
        with Path(output).open("rb") as stream:
            if stream.read(200).lstrip()[:1] in (b"<", b""):
                raise ValueError("the server sent no table")

    logger = pooch.get_logger()
    logger.disabled, was_disabled = True, logger.disabled  # It would print a mirror's password.
    try:
        return pooch.retrieve(url, None, fname=filename, path=cache, downloader=fetch)
    except (OSError, ValueError) as error:
        names = [address.rpartition("/")[2] for address in publication.urls]
        value = names[0] if len(names) == 1 else f"[{', '.join(names)}]"
        raise Unavailable(
            f"{filename} is needed{purpose and ' to '}{purpose}, but could not be downloaded to "
            f"{cache} ({type(error).__name__}). Fetch {' and '.join(publication.urls)} on another "
            f"machine and set `{publication.setting}: {value}`, or give a table of your own there."
        ) from None
    finally:
        logger.disabled = was_disabled
