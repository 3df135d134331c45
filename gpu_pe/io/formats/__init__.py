"""The named formats. A file that matches no signature is read as generic delimited text.

Each table maps signature tests to readers, for one type of content. The first match wins, and
binary formats come first, because the signature test of a text format decodes the file.
"""

from typing import Any

from gpu_pe.io.formats import (
    alleles,
    arrays,
    biom,
    feature_tables,
    mega,
    numpy_files,
    parquet,
    phylip,
    series,
    strings,
)
from gpu_pe.io.text import File

BINARY_DISTANCE_READERS = {
    biom.is_biom: feature_tables.reject_table,
    arrays.is_hdf5: arrays.read_hdf5_distances,
    parquet.is_parquet: parquet.read_distances,
    numpy_files.is_numpy: numpy_files.read_distances,
    arrays.is_plink_binary: arrays.read_plink_binary,
}
TEXT_DISTANCE_READERS = {
    mega.is_mega: mega.read_mega,
    phylip.is_phylip: phylip.read_phylip,
    feature_tables.is_mothur_shared: feature_tables.reject_table,
    feature_tables.is_mothur_count_table: feature_tables.reject_table,
    feature_tables.is_plink_raw: feature_tables.reject_table,
}
NUMBER_READERS = {
    biom.is_biom: feature_tables.reject_table,
    arrays.is_hdf5: arrays.read_hdf5_numbers,
    parquet.is_parquet: parquet.read_numbers,
    numpy_files.is_numpy: numpy_files.read_numbers,
    feature_tables.is_mothur_shared: feature_tables.read_mothur_shared,
    feature_tables.is_mothur_count_table: feature_tables.read_mothur_count_table,
    feature_tables.is_plink_raw: feature_tables.read_plink_raw,
}
# The values may be a SciPy sparse array. Each reader is listed with the axis of its objects.
FEATURE_READERS = {
    biom.is_biom: (biom.read_biom, "columns"),
    arrays.is_hdf5: (arrays.read_hdf5_numbers, "rows"),
    parquet.has_features_in_rows: (parquet.read_numbers, "columns"),
    parquet.is_parquet: (parquet.read_numbers, "rows"),
    numpy_files.is_sparse: (numpy_files.read_sparse, "rows"),
    numpy_files.is_numpy: (numpy_files.read_numbers, "rows"),
    feature_tables.is_mothur_shared: (feature_tables.read_mothur_shared, "rows"),
    feature_tables.is_compressed_table: (feature_tables.read_compressed_table, "columns"),
    feature_tables.is_mothur_count_table: (feature_tables.read_mothur_count_table, "columns"),
    feature_tables.is_plink_raw: (feature_tables.read_plink_genotypes, "rows"),
}
# Other objects may have no signature, so these readers are selected by the format's name.
OBJECT_FORMATS = {
    strings.is_fasta: "fasta",
    series.is_ts: "ts",
    alleles.is_allele_profiles: "alleles",
}
OBJECT_READERS = {
    "fasta": strings.read_fasta,
    "ts": series.read_ts,
    "alleles": alleles.read_allele_profiles,
    "ucr": series.read_ucr,
    "lines": strings.read_lines,
}


def match_signature[Entry](file: File, table: dict[Any, Entry]) -> Entry | None:
    return next((entry for matches, entry in table.items() if matches(file)), None)
