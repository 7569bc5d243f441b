"""--prices and --lag, which make the simulated device another one."""

import json
import random

import pytest

from command import HEADER, MIB, compare, output, refusal, requests, run

ONE_PAGE = requests(1)
REPORT = {"verdict": "sound", "driver_calls": [{"call": "create", "measured_us": 960, "simulated_us": 18}]}


def replay(trace, *arguments):
    return json.loads(output("replay", "-", "--json", *arguments, stdin=trace))


@pytest.mark.parametrize(
    ("prices", "microseconds"), [("h200", 58), ("A100", 230.5), ("rtx4050", 165), ("5x", 290), ("0.5x", 29)]
)
def test_a_page_costs_what_that_driver_charges(prices, microseconds):
    assert replay(ONE_PAGE, "--prices", prices)["driver_ms"] == pytest.approx(microseconds / 1000, abs=0.002)


def test_peers_pay_the_same_prices():
    [native] = compare("-", "torch-native", "--prices", "20x", stdin=ONE_PAGE)
    assert native["driver_ms"] == pytest.approx(0.7)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_report_of_doctor_gives_the_prices_that_it_has(tmp_path, encoding):
    (tmp_path / "report").write_text(json.dumps(REPORT, indent=2), encoding, newline="\r\n")
    assert replay(ONE_PAGE, "--prices", tmp_path / "report")["driver_ms"] == pytest.approx(1, abs=0.002)


def test_a_host_page_is_priced_by_its_size():
    def driver_ms(mebibytes):
        return replay(requests(mebibytes), "--device-memory", "2MiB", "--conf", "overflow=1GiB")["driver_ms"]

    assert driver_ms(200) - driver_ms(100) == pytest.approx(12.4, abs=0.01)


@pytest.mark.parametrize(("lag", "held"), [("0", 1), ("5ms", 1), ("20000us", 2), ("1s", 2)])
def test_another_stream_gets_memory_once_the_lag_has_passed(lag, held):
    trace = f"{HEADER}0,alloc,1,{64 * MIB},1\n1,free,1,,\n10000,alloc,2,{64 * MIB},2\n"
    assert replay(trace, "--lag", lag)["peak_reserved_bytes"] == held * 64 * MIB


def test_the_output_says_what_was_changed():
    for command in ("replay", "compare"):
        printed = output(command, "-", "--prices", "a100", "--lag", "5ms", stdin=ONE_PAGE)
        assert "are simulated, with the prices 'a100' and a lag of 5ms." in printed


@pytest.mark.parametrize("command", ["replay", "compare", "explain"])
@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--prices", "h100", "takes h200, a100, rtx4050, a factor such as 5x"),
        ("--prices", ".", "is a directory"),
        ("--prices", "/dev/zero", "over 1 MiB"),
        ("--prices", "0x", "above 0"),
        ("--prices", "nanx", "above 0"),
        ("--prices", "1001x", "up to 1000x"),
        ("--lag", "5", "such as 5ms"),
        ("--lag", "3601s", "up to an hour"),
    ],
)
def test_a_bad_value_is_named(command, option, value, cause):
    assert cause in refusal(command, "-", option, value, stdin=ONE_PAGE)


def test_a_real_device_has_its_own_prices():
    assert "are for sim" in refusal("replay", "-", "--backend", "cpu", "--lag", "5ms", stdin=ONE_PAGE)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(REPORT)[:-5], "not whole JSON"),
        ("[" * 100_000 + "]" * 100_000, "no list driver_calls"),
        ('{"driver_calls": []}', "timed no GPU"),
        ('{"driver_calls": [3]}', "a timing with no call"),
        ('{"driver_calls": [{"call": "\\u001b"}]}', "the unknown call"),
        ('{"driver_calls": [{"call": "map", "measured_us": "2"}]}', "needs a measured_us"),
        ('{"driver_calls": [{"call": "map", "measured_us": 1e300}]}', "needs a measured_us"),
    ],
    ids=range(7),
)
def test_a_bad_report_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "report").write_text(text)
    errors = refusal("replay", "-", "--prices", tmp_path / "report", stdin=ONE_PAGE)
    assert cause in errors and "\x1b" not in errors


def test_a_damaged_report_is_read_or_refused_in_one_line(tmp_path):
    draw = random.Random(1)
    for _ in range(200):
        text = list(json.dumps(REPORT))
        text[draw.randrange(len(text))] = draw.choice(["", "-", "e9", "0", '"', "[", "}", "null", "\0"])
        (tmp_path / "report").write_text("".join(text))
        done = run("replay", "-", "--prices", tmp_path / "report", stdin=ONE_PAGE)
        assert (done.returncode, done.stderr.count("\n")) in ((0, 0), (2, 1)), text
