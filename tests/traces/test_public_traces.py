"""Other people's files, against the figures in the SOURCES.md beside them."""

import json
import os
from pathlib import Path

import pytest

from command import compare, output, page_data

FOLDER = os.environ.get("TALLYALLOC_PUBLIC_TRACES")
pytestmark = pytest.mark.skipif(not FOLDER, reason="TALLYALLOC_PUBLIC_TRACES does not name the public traces")


def listed(subfolder):
    """Each file of the subfolder, with its row of SOURCES.md."""
    table, header = {}, []
    for line in Path(FOLDER, "SOURCES.md").read_text().splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        header = cells if cells[0] == "File" else header
        table[cells[0]] = dict(zip(header, cells, strict=False))
    files = sorted(Path(FOLDER, subfolder).iterdir())
    assert files
    return [(path, table[path.name]) for path in files]


def test_each_file_has_its_peak_live_bytes():
    for path, row in listed("pytorch-snapshots") + listed("minimalloc"):
        assert json.loads(output("replay", "--json", path))["peak_live_bytes"] == int(row["Peak live"]), path.name


def test_the_profiler_trace_has_its_peak_live_bytes():
    result = json.loads(output("replay", "--json", Path(FOLDER, "profiler/hta-rank1.json.gz")))
    assert f"peaks at {result['peak_live_bytes']:,}*" in Path(FOLDER, "SOURCES.md").read_text()


def test_each_snapshot_has_its_recorded_figures_and_all_of_them_are_accounted_for(tmp_path):
    for path, row in listed("pytorch-snapshots"):
        [model] = compare(path, "torch-native", "--html", tmp_path / "p.html")
        assert model["final_live_bytes"] == int(row["Live at end"]), path.name
        assert model["recorded_peak_reserved_bytes"] == int(row["Peak reserved"]), path.name
        if row["Reserved at start"] == "0":
            assert model["peak_reserved_bytes"] == int(row["Peak reserved"]), path.name
        for allocator in page_data(tmp_path / "p.html")["traces"][0]["allocators"]:
            assert sum(allocator["uses"]) == sum(span[1] for span in allocator["spans"]) == allocator["peak"], path.name
