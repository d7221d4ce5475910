"""From bytes to tables: delimited text, workbooks, AnnData, cBioPortal and downloads."""
