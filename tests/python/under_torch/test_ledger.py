"""The allocator's own ledger from Python: figures, tags, releases, settings and the device helpers."""

import ctypes
import platform
import threading
import warnings

import pytest
import rig
import tallyalloc
from rig import block, everywhere, keep_busy, pages, stand_in_only, torch, two_devices
from support import GIB, KIB, MIB
from tallyalloc import breakdown, device, tag

pytestmark = pytest.mark.setup(cpu=True, pinned=True)


@pages
def test_figures_are_by_device_by_type_or_overall():
    two_devices()
    tensors = [block(64, "cpu"), block(KIB, "cuda:0"), block(2000, "cuda:1"), torch.empty(128, pin_memory=True)]
    asked = (None, "cuda", torch.device("cuda:1"), 0, "cpu", "cpu:0", "cpu:pinned", "hip")
    assert [tallyalloc.allocated(it) for it in asked] == [3648, 3 * KIB, 2 * KIB, KIB, 576, 64, 512, 0]
    del tensors[2]
    assert (tallyalloc.freed(), tallyalloc.reserved("cuda")) == (2000, 4 * MIB)
    by_c_abi = rig.ledger((-1, -1))
    assert tallyalloc.stats() == {name: getattr(by_c_abi, name) for name, _ in by_c_abi._fields_}
    assert (tallyalloc.release("cuda:1"), tallyalloc.freed(), tallyalloc.release()) == (2 * MIB, 0, 0)
    with pytest.raises(ValueError, match="has cuda, hip and cpu devices, and no 'gpu'"):
        tallyalloc.allocated("gpu")
    with pytest.raises(TypeError, match="not float"):
        tallyalloc.allocated(1.0)


@pages
def test_the_summary_is_text_and_html():
    kept = block(1536)
    summary = tallyalloc.summary()
    assert summary.splitlines()[2].split()[:4] == ["all", "cuda", "1.50", "KiB"] and repr(summary) == summary
    assert f"<tr><td>cuda:0</td><td>{tallyalloc.format_bytes(kept.nbytes)}</td>" in summary._repr_html_()


@pages
def test_callbacks_hear_of_each_release_and_cannot_harm_the_job(capfd):
    heard = []

    def careless(_):
        block(20 * MIB)
        tallyalloc.release("cuda")
        raise KeyError("from a callback")

    with tallyalloc.flags(release_threshold="16MiB"), tallyalloc.on_release(heard.append):
        block(8 * MIB)
        assert heard == []
        block(8 * MIB)
        assert [(it.device, it.returned, it.reserved) for it in heard] == [("cuda:0", 8 * MIB, 0)]
        subscription = tallyalloc.on_release(careless)
        with pytest.raises(ZeroDivisionError):
            print(block(16 * MIB), 1 / 0)
        subscription.remove()
    tallyalloc.release()
    assert len(heard) == 2 and "KeyError: 'from a callback'" in capfd.readouterr().err


@pages
def test_tags_nest_follow_a_new_thread_and_end_on_an_exception():
    @tag("loader")
    def load():
        return block(300)

    tensors = []
    with tag("train"):
        tensors.append(block(1000))
        with pytest.raises(KeyError), tag("step"):
            tensors += [block(20, "cpu"), load()]
            raise KeyError
        thread = threading.Thread(target=lambda: tensors.append(block(7)))
        thread.start()
        thread.join()
        tensors.append(block(1000))
    assert breakdown().by("device", "tag") == {
        ("cuda:0", "train"): 2007,
        ("cuda:0", "train/step/loader"): 300,
        ("cpu:0", "train/step"): 20,
    }
    with pytest.raises(ValueError, match="a tag needs a name"), tag(""):
        pass
    with pytest.raises(TypeError, match="not int"):
        tag(3)


@pages
def test_a_backward_pass_on_autograds_thread_has_the_callers_tag():
    made = []

    class Marked(torch.autograd.Function):
        @staticmethod
        def forward(_, tensor):
            return tensor.clone()

        @staticmethod
        def backward(_, gradient):
            with tag("hook"):
                made.append(block(30))
            made.extend([block(500), block(2, "cpu"), threading.get_ident()])
            return gradient

    weight, gradient = torch.ones(4).cuda().requires_grad_(), torch.ones(4).cuda()
    with tag("forward"):
        outputs = [Marked.apply(weight) for _ in range(2)]
    with tag("backward"):
        torch.autograd.grad(outputs[0], weight, gradient)
    torch.autograd.grad(outputs[1], weight, gradient)
    assert made[3] != threading.get_ident()
    assert breakdown().by("tag") == {"": 32 + 502, "backward": 502, "forward": 32, "backward/hook": 30, "hook": 30}


@pages
def test_a_tag_need_not_nest_with_pytorchs_profiler():
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with tag("first"):
        profiler.start()
    with tag("second"):
        kept = block(9)
        profiler.stop()
    assert breakdown().by("tag") == {"second": kept.nbytes} and profiler.events()


@pages
@pytest.mark.setup(lines=False)
def test_out_of_memory_names_the_largest_holders_whatever_their_names():
    tensors = [block(KIB)]
    for size, name in enumerate(["a", "b", "c", "x" * 79 + "é" * 9, "two\nlines"], 2):
        with tag(name):
            tensors += [block(size * MIB // 2) for _ in range(2)]
    library = ctypes.CDLL("libtallyalloc.so.0")
    assert library.tally_push_tag(b"from C \xff") == 0
    with tag("inner"):
        tensors.append(block(9 * MIB))
    assert library.tally_pop_tag() == 0
    with pytest.raises(torch.OutOfMemoryError) as failure:
        block(1024 * GIB)
    assert str(failure.value).endswith(
        "The largest holders: 'from C \\xff/inner' 9.00 MiB in 1 block, 'two\\x0alines' 6.00 MiB in 2 blocks, "
        f"'{'x' * 79}é...' 5.00 MiB in 2 blocks, 'c' 4.00 MiB in 2 blocks, 'b' 3.00 MiB in 2 blocks."
    )
    assert breakdown().by("tag")["from C \\xff/inner"] == 9 * MIB


@pages
@pytest.mark.setup(lines=False)
def test_a_breakdown_gives_roles_and_dtypes_and_adds_up():
    with tag("<model>"):
        model = torch.nn.Sequential(torch.nn.Linear(100, 100, bias=False), torch.nn.BatchNorm1d(100, affine=False))
        model.extra = torch.nn.Parameter(torch.zeros(50, dtype=torch.bfloat16))
        model.tied = torch.nn.Parameter(model.extra.data[10:])
    optimizer = torch.optim.Adam(model[0].parameters())
    model(torch.randn(8, 100)).square().sum().backward()
    with tag("optimizer"):
        optimizer.step()
    scratch = torch.zeros(11)

    result = breakdown(model, optimizer)
    assert result.by("tag", "role", "dtype") == {
        ("<model>", "parameters", "float32"): 40_000,
        ("<model>", "parameters", "bfloat16"): 100,
        ("<model>", "other", "float32"): 800,
        ("<model>", "other", "int64"): 8,
        ("", "gradients", "float32"): 40_000,
        ("optimizer", "optimizer state", "float32"): 80_004,
        ("", "other", None): scratch.nbytes,
    }
    assert result.by("device") == {"cpu:0": tallyalloc.stats()["requested"]}
    assert str(result).splitlines()[1].split() == [
        "cpu:0",
        "optimizer",
        "optimizer",
        "state",
        "float32",
        "78.13",
        "KiB",
    ]
    assert "<td>&lt;model&gt;</td>" in result._repr_html_()
    with pytest.raises(TypeError, match="model is a module or a list of those, not Adam"):
        breakdown(optimizer)
    with pytest.raises(ValueError, match="takes some of device, tag, role, dtype"):
        result.by("colour")


def test_a_breakdown_lists_given_memory_that_is_not_tallyallocs():
    layer = torch.nn.Linear(10, 10, bias=False)
    assert breakdown([layer], torch.optim.SGD(layer.parameters())).rows == (
        ("cpu:0", None, "parameters", "float32", 400),
    )


@pages
def test_settings_change_and_come_back():
    assert tallyalloc.set_flags(release_threshold=4 * GIB, trim=True) == {"release_threshold": "auto", "trim": "off"}
    before = tallyalloc.get_flags()
    assert before["release_threshold"] == "4GiB" and tallyalloc.set_flags(**before) == before
    with pytest.raises(torch.OutOfMemoryError), tallyalloc.flags(release_threshold="off", limit="10MiB"):
        block(20 * MIB)
    assert tallyalloc.get_flags() == before and block(20 * MIB).nbytes
    with pytest.raises(ValueError, match="mode cannot change once a device is in use"):
        tallyalloc.set_flags(trim=False, mode="segments")
    assert tallyalloc.get_flags() == before


def test_a_setting_that_freezes_inside_a_block_says_so_and_the_others_come_back():
    tallyalloc.install()
    with (
        pytest.raises(ValueError, match="mode cannot change"),
        tallyalloc.flags(trim=True, mode="segments", moves="off"),
    ):
        block(1)
    assert [tallyalloc.get_flags()[key] for key in ("trim", "mode", "moves")] == ["off", "segments", "on"]


@stand_in_only
def test_versions_are_given_as_built_and_as_running():
    assert tallyalloc.version()["built"]["torch"] is None
    tallyalloc.install()
    expected = {"tallyalloc": tallyalloc.__version__, "python": platform.python_version(), "torch": torch.__version__}
    for versions in tallyalloc.version().values():
        assert versions.pop("cuda").startswith("13.") and versions == expected
    assert not rig.driver.is_initialised()


@everywhere
def test_the_helpers_act_on_the_device_named():
    two_devices()
    side, kept = torch.cuda.Stream(1), block(KIB, "cuda:0")
    with torch.cuda.stream(side):
        keep_busy(side, block(30 * MIB, "cuda:1"))
    device.synchronize()
    assert not side.query()
    device.synchronize("cuda:1")
    assert side.query()
    assert [device.max_memory_allocated(it) for it in (None, "cuda", 1)] == [kept.nbytes, kept.nbytes, 30 * MIB]
    for reset in (device.reset_peak_memory_stats, device.reset_max_memory_allocated):
        block(MIB, "cuda:1")
        reset(torch.device("cuda:1"))
        assert device.max_memory_allocated("cuda:1") == 0
    device.empty_cache("cuda")
    assert torch.cuda.memory_reserved(1) == torch.cuda.current_device() == 0
    assert device.device_count() == device.device_count("cuda:9") == torch.cuda.device_count()
    assert device.is_available() and not device.is_available("cuda:63")


def test_the_helpers_know_the_cpu_and_pass_over_what_is_absent():
    block(MIB, "cpu")
    for absent in ("cpu", "hip", "xpu", "mps", "cuda"):
        for action in (device.synchronize, device.empty_cache, device.reset_peak_memory_stats):
            action(absent)
        assert device.max_memory_allocated(absent) == 0
    assert [(device.is_available(it), device.device_count(it)) for it in ("cpu", "hip", "xpu", "mps")] == [
        (True, 1)
    ] + [(False, 0)] * 3
    with pytest.raises(ValueError, match="the device types are cuda, hip, cpu, xpu, mps, npu, not 'tpu'"):
        device.synchronize("tpu")

    tallyalloc.install(cpu=True)
    block(MIB, "cpu")
    assert device.max_memory_allocated("cpu") == MIB
    device.empty_cache("cpu")
    device.reset_peak_memory_stats("cpu")
    assert tallyalloc.reserved() == device.max_memory_allocated("cpu") == 0


def test_the_helpers_give_the_pluggable_route_its_peak():
    tallyalloc.install(route="pluggable")
    with tag("plugged"):
        kept = block(MIB)
    assert device.max_memory_allocated("cuda") == breakdown().by("tag")["plugged"] == kept.nbytes


@pytest.mark.parametrize(
    "name", ["allocated", "freed", "reserved", "stats", "summary", "release", "breakdown", "gather_stats", "profile"]
)
def test_the_ledger_warns_at_the_callers_line_until_something_is_installed(name):
    call = (lambda: tallyalloc.profile().start()) if name == "profile" else getattr(tallyalloc, name)
    with pytest.warns(RuntimeWarning, match="not installed, so its ledger is empty") as caught:
        call()
    assert [it.filename for it in caught] == [__file__]
    tallyalloc.install()
    with warnings.catch_warnings(action="error"):
        call()
