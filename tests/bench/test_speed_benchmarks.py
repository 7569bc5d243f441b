"""`make bench` still runs against every peer. No time is judged here."""

import json
import sys

from support import BUILD, ROOT, run


def test_each_peer_gets_a_ratio(tmp_path):
    events = [f"0,alloc,{n},{n * 3000},{n % 2}\n" for n in range(1, 200)] + [f"0,free,{n},,\n" for n in range(1, 200)]
    (tmp_path / "job.csv").write_text("time_us,op,id,size,stream\n" + "".join(events))
    command = [sys.executable, ROOT / "bench/micro/run.py", tmp_path / "job.csv", "--build", BUILD]
    printed = run([*command, "--json", tmp_path / "bench.json"]).stdout
    figures = json.loads((tmp_path / "bench.json").read_text())

    assert {peer: list(it) for peer, it in (figures["speedup"] | figures["host_speedup"]).items()} == {
        peer: ["job"] for peer in ("torch-native", "cub", "rmm", "glibc", "mimalloc", "jemalloc")
    }
    for peer, rows in figures["ns_per_call"].items():
        assert figures["speedup"][peer]["job"] == rows["job"]["peer"] / rows["job"]["tallyalloc"]
        assert f"{figures['speedup'][peer]['job']:.2f}" in printed
    assert figures["host_bytes_per_block"] <= 128
    assert list(figures["host_speedup_keeping"]) == list(figures["host_speedup"])
    assert 0 < figures["efficiency"]["rmm"]["job"] <= 1
    assert list(figures["ten_times_as_many_time"]) == ["streams", "gaps", "blocks", "pools", "released"]
